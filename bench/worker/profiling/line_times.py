"""The host's time on each line of a rank file."""

import linecache
import re
import sys
from _ctypes import CFuncPtr
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any

from bench.worker.profiling.kit_laps import Cost, Part, Stopwatch


@dataclass
class LineTimes:
    """In seconds. A line's time leaves out the file's own functions that it calls."""

    lines: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))
    """By function and line number."""
    calls: Counter[str] = field(default_factory=Counter)
    in_kernels: float = 0.0
    """The part that is spent in C++: in the kit's kernels, and on lines that call through ctypes."""
    outside: float = 0.0
    """While no function of the file runs."""
    laps: dict[int, dict[Part, Cost]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(Cost)))
    """What the kit's stopwatch has timed within each line."""

    @property
    def total(self) -> float:
        """Without the time that the watching takes."""
        return sum(self.lines.values()) + self.outside


def time_lines(run: Callable[[], object], file: Path) -> LineTimes:
    times, name = LineTimes(), str(file)
    places: list[tuple[str, int]] = []  # the innermost last
    stopwatch = Stopwatch()
    since = kernel_since = perf_counter()
    calls_c: dict[tuple[str, int], bool] = {}

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if code.co_filename == name:
            times.calls[code.co_name] += 1
            return on_line(frame, event, argument)
        return on_kernel_line if code.co_filename.startswith("<kernel") else None

    def on_line(frame: FrameType, event: str, _argument: Any) -> Any:
        nonlocal since
        if places:
            times.lines[places[-1]] += perf_counter() - since
            for part, cost in stopwatch.take():
                times.laps[places[-1][1]][part] += cost
        else:
            times.outside += perf_counter() - since
        if event in ("line", "return"):
            places.pop()
        if event in ("line", "call"):
            places.append((frame.f_code.co_name, frame.f_lineno))
            if event == "line" and places[-1] not in calls_c:
                calls_c[places[-1]] = _calls_c(frame)
        since = perf_counter()
        return on_line

    def on_kernel_line(_frame: FrameType, event: str, _argument: Any) -> Any:
        nonlocal kernel_since
        if event == "return":  # a kernel's last line is its call of the C++
            times.in_kernels += perf_counter() - kernel_since
        kernel_since = perf_counter()
        return on_kernel_line

    sys.settrace(on_call)
    try:
        run()
    finally:
        sys.settrace(None)
        times.outside += perf_counter() - since
        stopwatch.close()
    times.in_kernels += sum(times.lines[place] for place, is_so in calls_c.items() if is_so)
    return times


def _calls_c(frame: FrameType) -> bool:
    scope = frame.f_globals | dict(frame.f_locals)
    for dotted in re.findall(r"([\w.]+)\(", linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
        first, *rest = dotted.split(".")
        found = scope.get(first)
        for name in rest:
            found = getattr(found, "__dict__", {}).get(name)
        if isinstance(found, CFuncPtr):
            return True
    return False
