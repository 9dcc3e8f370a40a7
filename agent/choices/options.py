"""How the LLM is asked."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from bench.options import Seconds
from flatstep.files.options import Options

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Effort = Literal["default", "none", "minimal", "low", "medium", "high", "xhigh", "max"]


class LLMOptions(Options):
    """The flags that say how the LLM is asked."""

    effort: Effort | None = None
    """Reasoning, from `none` to `max`. Default: `high`, and on other servers `default`, which sends no value."""
    max_output_tokens: Annotated[int, Field(gt=0)] = 64_000
    """For a reply with its reasoning. A strong one has tens of kB of kernels."""
    context_tokens: Annotated[int, Field(gt=0)] | None = None
    """The model's context, to which the prompt is cut."""
    price: tuple[Dollars, Dollars, Dollars] | None = None
    """Dollars for a million tokens: INPUT,OUTPUT or INPUT,OUTPUT,CACHED."""
    retries: Annotated[int, Field(ge=0)] = 10
    """More tries after a failure that can pass."""
    llm_timeout: Seconds = 3600
    """Seconds for one whole reply."""
    replies: Annotated[int, Field(ge=1, le=64)] = 1
    """How many to have under way at once. Each is judged when it arrives."""
    trials: Annotated[int, Field(ge=0, le=64)] = 2
    """Quick trials that the LLM may ask for, for each attempt. They cost a reply, and are no attempts."""
    hint: tuple[str, ...] = ()
    """Your own words, added to the prompt."""
    prompts: Path | None = None
    """A folder whose files replace those of the same names in `prompts/`."""

    @field_validator("price", mode="before")
    @classmethod
    def _parse_price(cls, value: Any) -> Any:
        parts = value.replace("$", "").replace("/", ",").split(",") if isinstance(value, str) else value
        if parts is not None and not (isinstance(parts, list | tuple) and len(parts) in (2, 3)):
            raise ValueError("give dollars for a million tokens as INPUT,OUTPUT or INPUT,OUTPUT,CACHED, such as 5,25")
        return parts and (*parts, parts[0])[:3]

    @field_validator("hint", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("prompts")
    @classmethod
    def _absolute(cls, value: Path | None) -> Path | None:
        return value and value.expanduser().absolute()
