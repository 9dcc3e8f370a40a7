"""Lay out values in one block of memory, so that those which are never alive together share it."""

from collections.abc import Mapping
from typing import NamedTuple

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
