"""Time calls on the GPU."""

from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from agent.compiler.probing import Call

_ROUNDS = 5
_HEAD_START_CYCLES = 2_000_000  # about a millisecond


def seconds(calls: Sequence[Call], inputs: Sequence[Tensor]) -> list[float]:
    """The median time of each on the device, taken in turns.

    The device first idles while the host queues the call, so launches do not count, as under a CUDA graph.
    """
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in calls]
    for _ in range(_ROUNDS):
        for own, call in zip(spans, calls, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START_CYCLES)
            start.record()
            call(*inputs)
            end.record()
            own.append((start, end))
    torch.cuda.synchronize()
    return [median(start.elapsed_time(end) for start, end in own) / 1e3 for own in spans]
