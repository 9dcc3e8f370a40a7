"""The ranks that make a step together."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_made: Counter[tuple[int, ...]] = Counter()


class Peers:
    """Lets them agree, since ranks that took different paths would wait for each other for ever."""

    def __init__(self, ranks: Sequence[int] = (0,)) -> None:
        """Each of the `ranks` makes one, with the same list. No other rank takes part."""
        self.are_several = len(ranks) > 1
        if self.are_several:
            _made[key := tuple(ranks)] += 1
            self._store = dist.PrefixStore(f"flatstep/{key}/{_made[key]}", default_store())
            self._is_first, self._messages = dist.get_rank() == ranks[0], 0
            # On the host, so that no GPU waits for an answer. `new_group` would shift the names of the script's groups.
            own = ranks.index(dist.get_rank())
            self._group: Any = dist.ProcessGroupGloo(self._store, own, len(ranks), _timeout())

    def largest(self, *numbers: int) -> list[int]:
        """Of each number, over the ranks."""
        if not self.are_several:
            return list(numbers)
        with torch._C._DisableTorchDispatch():
            own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            found = own.new_empty(self._group.size(), len(numbers))
            # A gather takes half the rounds of a reduction. Its work is kept, or a thread of gloo might free that
            # while Python ends, which aborts the process.
            self._work = self._group.allgather([list(found)], [own])
            self._work.wait()
            return found.amax(0).tolist()

    def on_any(self, *facts: bool) -> list[bool]:
        return list(map(bool, self.largest(*facts)))

    def from_the_first(self, make: Callable[[], str]) -> str:
        """Only the first rank calls `make`, which must not raise."""
        self._messages += 1
        if self._is_first:
            self._store.set(f"message {self._messages}", make())
        return self._store.get(f"message {self._messages}").decode()


def _timeout() -> timedelta:
    """A script may have given its first rank a long time to work alone."""
    world: Any = dist.group.WORLD
    options = (getattr(world._get_backend(device), "options", None) for device in world._device_types)
    return max([dist.default_pg_timeout, *(each._timeout for each in options if each)])


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
