"""When a run ends."""

import re
from typing import Annotated, Any

from pydantic import Field, field_validator

from agent.choices.options import Dollars
from bench.options import Seconds
from flatstep.files.options import Options

DEFAULT_BUDGET = 10

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = re.compile(r"(\d+\.?\d*) *(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) *")


class Exhausted(Exception):
    """Nothing is left to propose, or a limit allows no more."""


class Limits(Options):
    """A run ends at the first of these that it reaches."""

    budget: Annotated[int, Field(ge=0)] | None = None
    """The LLM's attempts in the whole run, 10 by default. With no LLM, the rewrites'."""
    max_cost: Dollars | None = None
    """Dollars for the whole run. Several workloads get equal shares."""
    max_time: Seconds | None = None
    """Start no attempt after this long since the start or the last resume: seconds, 90m or 8h."""
    patience: Annotated[int, Field(ge=1)] | None = None
    """Stop after this many attempts in a row with no promotion."""

    @field_validator("max_time", mode="before")
    @classmethod
    def _parse_time(cls, value: Any) -> Any:
        if not isinstance(value, str) or re.fullmatch(r"-?[\d.]+", text := value.strip().lower()):
            return value
        if _SPAN.sub("", text):
            raise ValueError("give seconds, or a time such as 90m or 7h30m")
        return sum(float(number) * _UNITS[unit[0]] for number, unit in _SPAN.findall(text))

    def check_time(self, seconds: float) -> None:
        if self.max_time is not None and seconds >= self.max_time:
            raise Exhausted(f"--max-time of {self.max_time:g} s has passed.")

    def check_attempts(self, spent: int, since_promotion: int) -> None:
        if self.budget is not None and spent >= self.budget:
            raise Exhausted(f"--budget {self.budget} is spent.")
        if self.patience is not None and since_promotion >= self.patience:
            raise Exhausted(f"--patience {self.patience}: the last {since_promotion} attempts gave no promotion.")

    def attempts_left(self, spent: int, since_promotion: int, most: int) -> int:
        counts = ((self.budget, spent), (self.patience, since_promotion))
        return min([most, *(limit - count for limit, count in counts if limit is not None)])

    def allows_cost(self, paid: list[float], at_least: float, requests: int) -> bool:
        """Each request is taken to cost as much as the dearest so far."""
        return self.max_cost is None or sum(paid) + requests * max([*paid, at_least]) <= self.max_cost

    def check_cost(self, paid: list[float], at_least: float = 0, requests: int = 1) -> None:
        total, expected = sum(paid), max([*paid, at_least])
        if not self.allows_cost(paid, at_least, requests):
            raise Exhausted(
                f"--max-cost {self.max_cost:g}: ${total:.2f} is spent, and the next reply would take about "
                f"${expected:.2f}."
            )
