"""The rows of a profile, as they are printed for any device."""

import linecache
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

PRODUCTS = "matmuls, convolutions and attention"

_ROWS = 12


class Rows(NamedTuple):
    """Prints times as milliseconds a step, and as shares of the whole."""

    steps: int
    seconds: float
    """Of all the steps."""

    @property
    def milliseconds(self) -> float:
        return self.seconds * 1e3 / self.steps

    def headline(self) -> str:
        return f"A step takes {self.milliseconds:.2f} ms. Each table is from calls of its own."

    def all(self, rows: Iterable[tuple[str, float]]) -> list[str]:
        return [f"{s * 1e3 / self.steps:10.3f} ms {s / self.seconds:4.0%}  {label}" for label, s in rows]

    def largest(self, seconds: Mapping[str, float], count: int = _ROWS) -> list[str]:
        return self.all(sorted(seconds.items(), key=lambda item: -item[1])[:count])


def code_at(file: str, line: int) -> str:
    """What the line computes, without its targets, its `del` and its comment."""
    code = re.split(r"; del |  # ", linecache.getline(file, line).strip())[0]
    return (code.partition(" = ")[2] or code)[:80]
