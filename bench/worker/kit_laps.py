"""Read the stopwatch that the kernel kit builds into a rank file's libraries; see `stopwatch.h`."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import NamedTuple


class Lap(NamedTuple):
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
def kit_laps(module: ModuleType | None) -> Iterator[list[Lap]]:
    """The list is filled on leaving."""
    items = vars(module).values() if module else ()
    libraries = [item.cdll for item in items if type(item).__name__ == "Library" and hasattr(item, "cdll")]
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
