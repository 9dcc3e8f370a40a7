"""Time calls on the host."""

import math
import time
from collections.abc import Sequence

from torch import Tensor

from agent.compiler.probing import Call

_TIMING_S = 0.004
_ROUNDS = 12  # on a busy machine, the best of three is often off by more than two products differ
_LONGEST_S = 0.1


def seconds(calls: Sequence[Call], inputs: Sequence[Tensor]) -> list[float]:
    """The best time of each, taken in turns."""
    best, rounds, begin = [math.inf] * len(calls), 0, time.perf_counter()
    while rounds < 2 or time.perf_counter() - begin < (_LONGEST_S if rounds < _ROUNDS else _TIMING_S * len(calls)):
        rounds += 1
        for number, call in enumerate(calls):
            start = time.perf_counter()
            call(*inputs)
            best[number] = min(best[number], time.perf_counter() - start)
    return best
