"""Lay out values in one block of memory, so that those which are never alive together share it."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from flatstep.files.size import Size

_ALIGNMENT = 64  # as torch's allocator has it; a library may choose its order of adding by an address


class Life(NamedTuple):
    """A temporary's size, and the first and the last statement that use it."""

    nbytes: int
    first: int
    last: int
    """The steps that make it and that last read it."""


def plan_buffers(lives: Mapping[str, Life]) -> tuple[dict[str, int], int]:
    """Each value's offset, and the size of the block. The largest go first, each into the lowest gap that fits."""
    spans: dict[str, tuple[int, int]] = {}
    for name, life in sorted(lives.items(), key=lambda item: -item[1].nbytes):
        size, offset = -(-life.nbytes // _ALIGNMENT) * _ALIGNMENT, 0
        rivals = (
            span for each, span in spans.items() if lives[each].first <= life.last and life.first <= lives[each].last
        )
        for start, end in sorted(rivals):
            if offset + size <= start:
                break
            offset = max(offset, end)
        spans[name] = (offset, offset + size)
    return {name: start for name, (start, _) in spans.items()}, max((end for _, end in spans.values()), default=0)


def plan_sized_buffers(lives: Mapping[str, Life]) -> tuple[dict[str, int], int, dict[str, Size]]:
    """A plan that holds at every named size, since only values that grow alike share memory.

    It is in terms of units, which it also gives. Each is a sixteenth of its formula, rounded up for alignment.
    """
    groups: dict[int, dict[str, Life]] = defaultdict(dict)
    for name, life in lives.items():
        factor = math.gcd(*life.nbytes.terms.values()) if isinstance(life.nbytes, Size) else life.nbytes
        growth = life.nbytes // factor if factor else 1
        groups[growth][name] = life._replace(nbytes=factor if growth == 1 else 16 * factor)
    offsets: dict[str, int] = {}
    total, units = 0, dict[str, Size]()
    for growth, group in groups.items():
        unit = 1
        if isinstance(growth, Size):
            units[name := f"UNIT_{len(units)}"] = growth
            unit = Size.named(name, 1)
        starts, nbytes = plan_buffers(group)
        offsets |= {name: total + start * unit for name, start in starts.items()}
        total += nbytes * unit
    return offsets, total, units
