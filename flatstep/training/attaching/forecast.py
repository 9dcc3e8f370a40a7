"""Say at the end of a recording run what `flatstep loop` is likely to gain, and to cost.

The ranges are those of the workloads in docs/figures.md, with the gains of a CPU whose BLAS is fast as their low end.
"""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import mean, median
from typing import Any

from torch import Tensor

_DENSE_GAIN = 1.05, 2.7
_SHARE_IN_ROWS = 0.5, 0.9  # of a step's time, which shrinks with the rows that are left out
_WHOLE_CALL, _MOST_IN_A_CALL = 3, 5  # times its forward pass; the second is with the optimizer
_LOOP_STEPS, _SHORTEST_LOOP_S = 130, 60.0
_WORTH_IT = 1.1
_IGNORED = -100
_MOST_CALLS = 64


@dataclass
class Prospect:
    """What one recorder has seen."""

    calls: float = 0
    """Those that its workload's file would have served."""
    live: float = 1
    is_on_cpu: bool = True


class Outlook:
    """What a model's recorders have seen, and how long its first training calls take."""

    def __init__(self) -> None:
        self.workloads: dict[str, Prospect] = {}
        self._starts: list[float] = []
        self._seconds: list[float] = []

    def timed(self, forward: Callable[[], Any]) -> Any:
        start, value = time.perf_counter(), forward()
        if len(self._starts) < _MOST_CALLS:
            self._starts.append(start)
            self._seconds.append(time.perf_counter() - start)
        return value

    def forecast(self, calls: int) -> str:
        """The run has made this many training calls."""
        prospects = self.workloads.values()
        served = min(sum(each.calls for each in prospects) / calls, 1)
        text = f"Files will serve about {served:.0%} of calls like this run's."
        if not all(each.is_on_cpu for each in prospects):
            return f"{text} No gain has been measured on a GPU yet, so there is no forecast of one."
        call_s, share = _WHOLE_CALL * median(self._seconds), self._share_of_the_time(_WHOLE_CALL)
        low, high = gain_range(
            mean(each.live for each in prospects), served * share, served * self._share_of_the_time(_MOST_IN_A_CALL)
        )
        loop_s = len(prospects) * max(_LOOP_STEPS * call_s, _SHORTEST_LOOP_S)
        text += f" Expect the training to be {low:g} to {high:g} times as fast, and the loop to take about "
        text += f"{math.ceil(loop_s / 60)} min without an LLM."
        if high <= _WORTH_IT:
            cause = "Most calls differ from one another" if served < share else "Most of the time goes elsewhere"
            return f"{text} {cause}, so the loop is not worth running."
        saved_s = call_s / share * (1 - 1 / math.sqrt(max(low, 1) * high))
        return f"{text} That has paid after about {int(float(f'{loop_s / saved_s:.1g}')):,} training calls."

    def _share_of_the_time(self, times_forward: float) -> float:
        """The later calls count, since the first ones are being recorded."""
        starts, seconds = (each[len(each) // 2 :] for each in (self._starts, self._seconds))
        return min(times_forward * sum(seconds[:-1]) / (starts[-1] - starts[0]), 1) if len(starts) > 1 else 1


def live_share(batches: Iterable[Mapping[str, Tensor]]) -> float:
    """The share of rows that are no padding, as far as masks and labels tell."""
    shares = []
    for batch in batches:
        tables = [
            x for x in batch.values() if x.dim() == 2 and x.numel() and not (x.is_floating_point() or x.is_complex())
        ]
        masks = [x != 0 for x in tables if ((x == 0) | (x == 1)).all() and x.any(1).all()]
        masks += [x != _IGNORED for x in tables if (x == _IGNORED).any()]
        shares.append(mean([float(mask.float().mean()) for mask in masks] or [1.0]))
    return mean(shares or [1.0])


def gain_range(live: float, *shares_of_time: float) -> tuple[float, float]:
    """Of the whole script, if what files serve takes at least the first share of its time, and at most the second."""
    gains = (dense / (1 - in_rows * (1 - live)) for dense, in_rows in zip(_DENSE_GAIN, _SHARE_IN_ROWS, strict=True))
    low, high = (1 / (1 - share + share / gain) for gain, share in zip(gains, shares_of_time, strict=True))
    return math.floor(low * 10) / 10, math.ceil(high * 10) / 10
