"""One rank's peak memory during a step: the allocator's counter on a GPU, resident pages on a CPU."""

import contextlib
import ctypes
from pathlib import Path

import psutil
import torch

from flatten.jobs.resident import resident_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def steady_allocator() -> None:
    """Keep glibc from returning the heap to the system between steps, as a GPU's allocator keeps its memory.

    Whether it does depends on what happens to lie at the top of the heap. That is luck, it lasts for a
    process's life, and the page faults make one process of a 135M model 20% slower than its twin.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # where glibc's own moving threshold ends up


class Meter:
    """Make it before the workload is built: what the process holds by then is not counted."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._inherited = 0 if on_gpu else resident_memory().now

    def reset(self) -> None:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            with contextlib.suppress(OSError):  # where this is forbidden, the peak is the process's own
                Path("/proc/self/clear_refs").write_text("5")

    def peak_bytes(self) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_reserved()
        return resident_memory().peak - self._inherited

    def free_bytes(self) -> int:
        """What is left on this rank's device. The ranks of a CPU target all draw on the same figure."""
        return torch.cuda.mem_get_info()[0] if self._on_gpu else psutil.virtual_memory().available

    def release(self) -> None:
        """Give what the allocator has cached back to the system."""
        if self._on_gpu:
            torch.cuda.empty_cache()
        elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
