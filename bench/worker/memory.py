"""One rank's peak memory during a step: the allocator's counter on a GPU, resident pages on a CPU."""

import contextlib
import ctypes
import re
from pathlib import Path

import psutil
import torch


def _status_bytes() -> dict[str, int]:
    text = Path("/proc/self/status").read_text()
    return {key: int(kilobytes) << 10 for key, kilobytes in re.findall(r"(\w+):\s+(\d+) kB", text)}


class Meter:
    """Make it before the workload is built: what the process holds by then is not counted."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._inherited = _status_bytes()["RssAnon"]

    def reset(self) -> None:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            with contextlib.suppress(OSError):  # where this is forbidden, the peak is the process's own
                Path("/proc/self/clear_refs").write_text("5")

    def peak_bytes(self) -> int:
        if self._on_gpu:
            return torch.cuda.max_memory_reserved()
        status = _status_bytes()
        return status["VmHWM"] - status["RssFile"] - self._inherited

    def free_bytes(self) -> int:
        """What is left on this rank's device. The ranks of a CPU target all draw on the same figure."""
        return torch.cuda.mem_get_info()[0] if self._on_gpu else psutil.virtual_memory().available

    def release(self) -> None:
        """Give what the allocator has cached back to the system."""
        if self._on_gpu:
            torch.cuda.empty_cache()
        elif trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
