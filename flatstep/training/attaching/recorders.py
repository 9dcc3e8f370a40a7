"""Give each frequent kind of call a recorder, and so a workload, of its own."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch

from flatstep.training.attaching.recorder import Recorder, kind_of
from flatstep.workloads.parts import Arguments, Parts

_MOST_KINDS = 4
_FEWEST_CALLS, _LEAST_SHARE = 3, 0.1
_MOST_COUNTED = 256


class Recorders:
    """The first one sees every kind that has no other, and keeps the commonest of those."""

    def __init__(self, new: Callable[[bool], Recorder], is_shared: bool) -> None:
        """`new` is told whether it makes a further one. A call that `is_shared` by several ranks gets none."""
        self._most_kinds = 1 if is_shared else _MOST_KINDS
        self._new, self._first = new, new(False)
        self._further: dict[str, Recorder] = {}
        self._counts: Counter[str] = Counter()

    def all(self) -> Collection[Recorder]:
        return [self._first, *self._further.values()]

    def watch(self, arguments: Arguments, parts: Parts, device: torch.device) -> Any:
        """Make the call eagerly."""
        kind = kind_of(parts, device)
        if kind in self._counts or len(self._counts) < _MOST_COUNTED:
            self._counts[kind] += 1
        is_frequent = self._counts[kind] >= max(_FEWEST_CALLS, _LEAST_SHARE * self._counts.total())
        is_left_out = self._first.is_recording and kind != self._first.kind and kind not in self._further
        if is_frequent and is_left_out and len(self.all()) < self._most_kinds:
            self._first.leave(kind)
            self._further[kind] = self._new(True)
            self._further[kind].seen[kind] = self._counts[kind] - 1
        return self._further.get(kind, self._first).watch(arguments, parts, device)
