"""One rank's peak memory during a step: the allocator's counter on a GPU, resident pages on a CPU."""

import contextlib
import ctypes
from pathlib import Path

import psutil
import torch

from flatten.jobs.resident import resident_memory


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
