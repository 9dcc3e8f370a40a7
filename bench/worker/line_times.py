"""The host's time on each line of a rank file."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from types import FrameType
from typing import Any


@dataclass
class LineTimes:
    """In seconds. A line's time leaves out the file's own functions that it calls."""

    lines: dict[tuple[str, int], float] = field(default_factory=lambda: defaultdict(float))
    """By function and line number."""
    calls: Counter[str] = field(default_factory=Counter)
    in_kernels: float = 0.0
    """The part that is spent in the C++ of the kit's kernels."""


def time_lines(run: Callable[[], object], file: Path) -> LineTimes:
    times, name = LineTimes(), str(file)
    places: list[tuple[str, int]] = []  # the innermost last
    since = kernel_since = 0.0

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
        if event in ("line", "return"):
            places.pop()
        if event in ("line", "call"):
            places.append((frame.f_code.co_name, frame.f_lineno))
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
    return times
