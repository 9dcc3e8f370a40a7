"""The ranks that make a step together."""

from collections import Counter
from collections.abc import Callable, Sequence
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
            self._group: Any = dist.ProcessGroupGloo(self._store, own, len(ranks), dist.default_pg_timeout)

    def largest(self, *numbers: int) -> list[int]:
        """Of each number, over the ranks."""
        if not self.are_several:
            return list(numbers)
        with torch._C._DisableTorchDispatch():
            found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            # It is kept, or a thread of gloo might free it while Python ends, which aborts the process.
            self._work = self._group.allreduce(found, dist.ReduceOp.MAX)
            self._work.wait()
            return found.tolist()

    def on_any(self, *facts: bool) -> list[bool]:
        return list(map(bool, self.largest(*facts)))

    def from_the_first(self, make: Callable[[], str]) -> str:
        """Only the first rank calls `make`, which must not raise."""
        self._messages += 1
        if self._is_first:
            self._store.set(f"message {self._messages}", make())
        return self._store.get(f"message {self._messages}").decode()


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
