"""Read the stopwatch that the kernel kit builds into a rank file's libraries; see `stopwatch.h`."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Lap(NamedTuple):
    """The time that the kit spent in one function, on one shape."""

    name: str
    shape: str
    flops: float
    seconds: float
    calls: int


class _CLap(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("shape", ctypes.c_long * 3),
        ("flops", ctypes.c_double),
        ("seconds", ctypes.c_double),
        ("calls", ctypes.c_long),
    )


@contextmanager
def kit_laps() -> Iterator[list[Lap]]:
    """The list is filled on leaving. Libraries are found in the process, wherever the file keeps them."""
    paths = re.findall(r" (/.*/flatstep/\w{32}\.so)$", Path("/proc/self/maps").read_text(), re.M)
    libraries = map(ctypes.CDLL, set(paths))
    switches = [each.switch_stopwatch for each in libraries if hasattr(each, "switch_stopwatch")]
    laps: list[Lap] = []
    found = ctypes.POINTER(_CLap)()
    for switch in switches:
        switch(True, ctypes.byref(found))
    try:
        yield laps
    finally:
        for switch in switches:
            count = switch(False, ctypes.byref(found))
            for lap in found[:count]:
                shape = " x ".join(str(size) for size in lap.shape if size)
                laps.append(Lap(lap.name.decode(), shape, lap.flops, lap.seconds, lap.calls))
