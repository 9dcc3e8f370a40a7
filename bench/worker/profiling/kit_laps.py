"""Read the stopwatch that the kernel kit builds into a rank file's libraries; see `stopwatch.h`."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from flatten.workers.closing import Closing


class Order(NamedTuple):
    """In which the BLAS adds the terms of a product; see `tiles.h`."""

    block: int
    """0 if the kit has found none that gives the BLAS's bits."""
    even_end: bool
    onto_zero: bool


class Part(NamedTuple):
    """One of the kit's functions, or a kernel, on one shape."""

    name: str
    shape: tuple[int, ...]
    order: Order | None = None


@dataclass
class Cost:
    """Of some calls."""

    seconds: float = 0.0
    calls: int = 0
    flops: float = 0.0
    left_out_flops: float = 0.0
    """Those of `flops` that were not done, since their rows or terms were zeros."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


class _CLap(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("shape", ctypes.c_long * 3),
        ("flops", ctypes.c_double),
        ("seconds", ctypes.c_double),
        ("calls", ctypes.c_long),
    )


class _CNote(ctypes.Structure):
    _fields_ = (
        ("left_out_flops", ctypes.c_double),
        ("block", ctypes.c_long),
        ("even_end", ctypes.c_bool),
        ("onto_zero", ctypes.c_bool),
        ("has_order", ctypes.c_bool),
    )


class Stopwatch(Closing):
    """Runs until it is closed. Libraries are found in the process, wherever the file keeps them."""

    def __init__(self) -> None:
        paths = re.findall(r" (/.*/flatstep/\w{32}\.so)$", Path("/proc/self/maps").read_text(), re.M)
        self._libraries = [each for each in map(ctypes.CDLL, set(paths)) if hasattr(each, "switch_stopwatch")]
        self.take()

    def take(self, stays_on: bool = True) -> list[tuple[Part, Cost]]:
        """The laps since the last call."""
        found, laps = [], ctypes.POINTER(_CLap)()
        for library in self._libraries:
            for number in range(library.switch_stopwatch(stays_on, ctypes.byref(laps))):
                lap, note = laps[number], _CNote()
                if hasattr(library, "read_note"):  # stored kits may lack it
                    library.read_note(ctypes.c_long(number), ctypes.byref(note))
                order = Order(note.block, note.even_end, note.onto_zero) if note.has_order else None
                part = Part(lap.name.decode(), tuple(size for size in lap.shape if size), order)
                found.append((part, Cost(lap.seconds, lap.calls, lap.flops, note.left_out_flops)))
        return found

    def close(self) -> None:
        self.take(stays_on=False)
