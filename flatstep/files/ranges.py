"""The ranges of named sizes, as people type them: `B=1..8,T=16..256:8`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

NONE = "none"

_ENTRY = re.compile(r"(\w+)\s*[=:]\s*(\d+)\s*(?:\.\.\.?|-|\u2013|\u2026|to)\s*(\d+)(?:\s*(?::|by)\s*(\d+))?")
_NAME = re.compile(r"[A-Z][A-Z0-9]{0,2}")
_OTHER_SPELLINGS = {"BATCH_SIZE": "B", "BATCH": "B", "SEQ_LEN": "T", "LENGTH": "T"}


class Range(NamedTuple):
    """From `lowest` to `highest`, both included."""

    lowest: int
    highest: int
    step: int = 1

    @property
    def values(self) -> range:
        return range(self.lowest, self.highest + 1, self.step)

    def __str__(self) -> str:
        return f"{self.lowest}..{self.highest}" + (f":{self.step}" if self.step > 1 else "")


def parse_ranges(given: str | Mapping[str, Any] | None) -> dict[str, Range]:
    """From text, or from a table of pairs or `range`s. Raises `ValueError`."""
    if isinstance(given, Mapping):
        given = ",".join(f"{name}={_spelt(each)}" for name, each in given.items())
    if given is None or (text := str(given).strip().lower().replace("-size", "_size").replace("-len", "_len")) == NONE:
        return {}
    if _ENTRY.sub("", text).strip(",; \t") or not text:
        raise ValueError("give each size's range, as in B=1..8,T=17..256")
    ranges: dict[str, Range] = {}
    for typed, lowest, highest, step in _ENTRY.findall(text):
        name = _OTHER_SPELLINGS.get(typed.upper(), typed.upper())
        if not _NAME.fullmatch(name):
            raise ValueError(f"a size's name is up to three capital letters, such as B or T, and not {typed}")
        if name in ranges:
            raise ValueError(f"{name} is given twice")
        if not (int(step or 1) and 0 < int(lowest) <= int(highest) - int(step or 1)):
            raise ValueError(f"{name} must start at 1 or more, and take at least two values")
        values = Range(int(lowest), int(highest), int(step or 1)).values
        ranges[name] = Range(values[0], values[-1], values.step)
    return dict(sorted(ranges.items()))


def ranges_text(ranges: Mapping[str, Range]) -> str:
    return ",".join(f"{name}={each}" for name, each in ranges.items()) or NONE


def _spelt(given: Any) -> str:
    if isinstance(given, range) and given:
        return str(Range(given[0], given[-1], given.step))
    return str(Range(*given)) if isinstance(given, list | tuple) and len(given) in (2, 3) else str(given)
