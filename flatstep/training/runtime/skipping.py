"""Which calls may leave out the rows that the loss does not depend on.

A file offers that with `forward(weights, batch, may_skip=False)`. In a call with `may_skip=True`, an output that gets
no gradient may be None, and either half may raise `OverflowError`. The caller then makes the call again without the
flag, from the same random state.
"""

import inspect
from types import ModuleType

from flatstep.files.manifest import Manifest

_SHORTEST_REST, _MOST_DOUBLINGS = 4, 8


def can_skip(file: ModuleType, manifest: Manifest) -> bool:
    return manifest.allows_skipping and "may_skip" in inspect.signature(file.forward).parameters


class Skipping:
    """A call that is made again costs more than it has saved. So if that keeps happening, such calls get ever rarer."""

    def __init__(self, is_offered: bool) -> None:
        self.is_offered, self._rest, self._doublings = is_offered, 0, 0

    def takes_next_call(self) -> bool:
        if self._rest:
            self._rest -= 1
            return False
        self._doublings = max(self._doublings - 1, 0)
        return self.is_offered

    def count_waste(self) -> None:
        self._doublings = min(self._doublings + 2, _MOST_DOUBLINGS)
        self._rest = _SHORTEST_REST << self._doublings
