"""Which calls are repeated eagerly, and whether there is room for that."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import psutil
import torch

from flatstep.files.room import free_host_bytes
from flatstep.workloads.settings import kernel_settings


class Schedule:
    """Calls 1, 2, 4, 8 and so on, every `every`th call, and the first call under other settings of torch."""

    checks_recur: ClassVar[bool] = True
    """`compare` turns this off in its workers, so that no timed call holds a check. The first call still has one."""

    def __init__(self, is_on: bool, every: int | None, device: torch.device, needed_bytes: int = 0) -> None:
        self._is_on, self._every, self._device = is_on, every, device
        self._calls, self._is_owed, self._needed_bytes = 0, False, needed_bytes
        self._checked: set[tuple[Any, ...]] = set()

    def count_call(self) -> bool:
        """Whether a check is due. One that falls on a call that runs eagerly is made on the next flat one."""
        if not self._is_on:
            return False
        self._calls += 1
        if self.checks_recur:
            self._is_owed |= self._calls.bit_count() == 1 or bool(self._every and self._calls % self._every == 0)
        return self._is_owed or kernel_settings() not in self._checked

    def settle(self, settings: tuple[Any, ...] | None = None) -> None:
        """`settings` are those of the call that was checked, if they may have changed since."""
        self._is_owed = False
        self._checked.add(settings or kernel_settings())

    def has_room(self) -> bool:
        """By what the first check took. A host that runs out kills the process, and ranks cannot recover together."""
        if self._device.type == "cpu":
            return self._needed_bytes <= free_host_bytes()
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return self._needed_bytes <= torch.cuda.mem_get_info(self._device)[0] + cached

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """The peaks belong to the script and are not reset, so only a check that raises them can be measured."""
        used, peak = self._usage()
        yield
        if (new_peak := self._usage()[1]) > peak and not self._needed_bytes:
            self._needed_bytes = new_peak - used

    def _usage(self) -> tuple[int, int]:
        if self._device.type == "cpu":
            return psutil.Process().memory_info().rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        return torch.cuda.memory_allocated(self._device), torch.cuda.max_memory_allocated(self._device)
