"""Label each line of a rank file for the profiler, and count the bytes and FLOPs that it stands for."""

import ast
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.profiler import record_function

from flatstep.files.layout import Layout
from flatten.tracing.flop_counting import FlopCounter

LABEL = "line "

See = Callable[[int, str, torch.Tensor], None]


@dataclass
class Work:
    """Of all runs of one line."""

    bytes: int = 0
    """If each tensor that the line names is read or written once."""
    flops: float = 0


@contextmanager
def labelling_lines(file: Path, see: See = lambda *_: None) -> Iterator[dict[str, Work]]:
    """Gives the work by label. A line's label ends where it calls a function of the file, so none overlap.

    `see` gets each tensor that a line has made.
    """
    reads, writes = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Del):
            (reads if isinstance(node.ctx, ast.Load) else writes)[node.lineno].add(node.id)
    work: dict[str, Work] = defaultdict(Work)
    span, counter = ExitStack(), FlopCounter()

    def finish(frame: FrameType, line: int, flops_before: float) -> None:
        work[f"{LABEL}{line}"].bytes += _bytes_of(frame, writes[line])
        work[f"{LABEL}{line}"].flops += counter.by_dtype.total() - flops_before
        for name, tensor in _tensors(frame, writes[line]).items():
            see(line, name, tensor)

    def on_event(frame: FrameType, event: str, _argument: Any) -> Any:
        if frame.f_code.co_filename != str(file):
            return None
        span.close()
        if event == "line":
            label = f"{LABEL}{frame.f_lineno}"
            work[label].bytes += _bytes_of(frame, reads[frame.f_lineno])
            span.callback(finish, frame, frame.f_lineno, counter.by_dtype.total())
            span.enter_context(record_function(label))
        return on_event

    with counter, span:
        sys.settrace(on_event)
        try:
            yield work
        finally:
            sys.settrace(None)


def _bytes_of(frame: FrameType, names: Iterable[str]) -> int:
    """A broadcast tensor counts by its memory, and a slice by its elements."""
    return sum(min(each.nbytes, Layout.of(each).nbytes) for each in _tensors(frame, names).values())


def _tensors(frame: FrameType, names: Iterable[str]) -> dict[str, torch.Tensor]:
    local = frame.f_locals
    return {name: x for name in names if isinstance(x := local.get(name), torch.Tensor) and x.layout == torch.strided}
