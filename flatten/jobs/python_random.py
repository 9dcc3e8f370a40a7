"""Notice a step that draws from Python's or numpy's generator: a trace would fix one draw."""

import random
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy

from flatstep.workloads.source_lines import is_model_code, line_of


def python_random_state() -> object:
    _, keys, *rest = numpy.random.get_state()
    return random.getstate(), bytes(keys), rest  # type: ignore[arg-type]


def line_that_draws(run: Callable[[], object]) -> str:
    before, line, has_drawn = python_random_state(), "the step", False

    def watch(frame: FrameType, _event: str, _argument: Any) -> Any:
        nonlocal line, has_drawn
        if has_drawn or not is_model_code(frame):
            return None
        has_drawn = python_random_state() != before
        line = line if has_drawn else line_of(frame)
        return watch

    sys.settrace(watch)
    try:
        run()
    finally:
        sys.settrace(None)
    return line
