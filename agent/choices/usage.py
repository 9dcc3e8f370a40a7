"""Tokens, and what they cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from flatstep.errors import FlatstepError


class Usage(BaseModel):
    """The tokens of one or several requests, and their cost in dollars."""

    input_tokens: int = 0
    """With those that were read from a cache or written to one."""
    output_tokens: int = 0
    """With reasoning."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    long_cache_write_tokens: int = 0
    """Those of the written tokens that the cache keeps for an hour or more."""
    cost: float | None = None
    """In dollars. None where the price is unknown."""
    estimated: bool = False
    """Whether tokens were counted from characters, since the provider gave no figure."""

    def __str__(self) -> str:
        cached = f" ({self.cache_read_tokens:,} cached)" if self.cache_read_tokens else ""
        cost = "price unknown" if self.cost is None else f"${self.cost:,.{2 if self.cost >= 1 else 4}f}"
        about = "about " if self.estimated else ""
        return f"{about}{self.input_tokens:,} tokens in{cached}, {self.output_tokens:,} out, {cost}"


_COUNTS = {name for name in Usage.model_fields if name.endswith("_tokens")}
_LONG_WRITE_PRICE = 2.0  # times the input's, for Anthropic's hour and OpenAI's 12 alike
_OPEN_WEIGHTS = "gpt-oss"


def total(usages: Sequence[Usage]) -> Usage:
    counts: dict[str, Any] = {name: sum(getattr(each, name) for each in usages) for name in _COUNTS}
    costs = [each.cost for each in usages if each.cost is not None]
    cost = sum(costs) if len(costs) == len(usages) else None
    return Usage(**counts, cost=cost, estimated=any(each.estimated for each in usages))


@dataclass(frozen=True)
class Tariff:
    """One model's prices and the size of its context."""

    llm: str
    price: tuple[float, float, float] | None = None
    """The user's, which goes before a published one."""
    is_hosted: bool = True
    """Whether the server is the provider's own. Another may run a model with open weights as it likes."""

    def cost(self, usage: Usage) -> float | None:
        if long := usage.long_cache_write_tokens:
            # They are priced as plain input first, and then get their surcharge.
            surcharge = _LONG_WRITE_PRICE - 1
            short = {"cache_write_tokens": usage.cache_write_tokens - long, "long_cache_write_tokens": 0}
            tokens = max(usage.input_tokens, long)  # the input's price can depend on the whole prompt's length
            once, as_input = self.cost(usage.model_copy(update=short)), self.cost(Usage(input_tokens=tokens))
            return None if once is None or as_input is None else once + surcharge * as_input * long / tokens
        if self.price:
            fresh = usage.input_tokens - usage.cache_read_tokens + usage.cache_write_tokens / 4  # a write is 25% more
            counts = (fresh, usage.output_tokens, usage.cache_read_tokens)
            return sum(count * price for count, price in zip(counts, self.price, strict=True)) / 1e6
        published = self._published(usage)
        return published and float(published.total_price)

    def required_cost(self, usage: Usage) -> float:
        """For a cap, under which an unknown cost must never pass for none."""
        cost = self.cost(usage) if usage.cost is None else usage.cost
        if cost is None:
            raise FlatstepError(
                f"--max-cost needs a price, and none is known for {self.llm}. "
                "Give --price INPUT,OUTPUT in dollars for a million tokens."
            )
        return cost

    @property
    def context_tokens(self) -> int | None:
        published = self._published(Usage())
        tokens: int | None = published and published.model.context_window
        return tokens

    def _published(self, usage: Usage) -> Any:
        provider, _, model = self.llm.partition(":")
        if provider not in ("anthropic", "openai") or (_OPEN_WEIGHTS in model and not self.is_hosted):
            return None
        import genai_prices  # it takes a while, and most runs with no LLM never need it

        try:
            counts = genai_prices.Usage(**usage.model_dump(include=_COUNTS - {"long_cache_write_tokens"}))
            return genai_prices.calc_price(counts, model, provider_id=provider)
        except (LookupError, ValueError):  # no such model, or counts that contradict each other
            return None
