"""Watch the named values of a rank file as it runs."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch


class Place(NamedTuple):
    """Where in a rank file a value was made."""

    function: str
    call: int
    """Which call of the function, from 0."""
    line: int
    """The line that had just run."""


@contextmanager
def watching(file: Path, see: Callable[[Place, str, torch.Tensor], None]) -> Iterator[None]:
    """Call `see` whenever a local variable of a function in `file` is bound to a new tensor."""
    calls: Counter[str] = Counter()

    def on_call(frame: FrameType, _event: str, _argument: Any) -> Any:
        code = frame.f_code
        if code.co_filename != str(file) or code.co_name.startswith("<"):
            return None
        call, line = calls[code.co_name], code.co_firstlineno
        calls[code.co_name] += 1
        seen: dict[str, weakref.ref[torch.Tensor]] = {}

        def on_line(frame: FrameType, _event: str, _argument: Any) -> Any:
            nonlocal line
            for name, value in frame.f_locals.items():
                if isinstance(value, torch.Tensor) and (name not in seen or seen[name]() is not value):
                    seen[name] = weakref.ref(value)
                    see(Place(code.co_name, call, line), name, value)
            line = frame.f_lineno
            return on_line

        return on_line

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)
