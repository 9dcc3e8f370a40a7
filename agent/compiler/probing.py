"""Hold a kernel to the ATen calls that it would replace, on this machine."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from agent.compiler.program import Statement
from flatten.digest import canonical_nans
from flatten.manifest import Layout

_SPECIAL_VALUES = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 3e38)
_ENOUGH_RESULTS = 4096  # two orders of summing can agree on a few by chance
_LARGE = 1 << 20
_TIMING_S = 0.004

Kernel = Callable[..., Any]


class Probe:
    def __init__(
        self,
        statements: Sequence[Statement],
        arguments: Sequence[str],
        results: Sequence[str],
        layouts: Mapping[str, Layout],
        namespace: dict[str, Any],
    ) -> None:
        self._code = compile("\n".join(statement.code for statement in statements), "<probe>", "exec")
        self._arguments, self._results, self._layouts, self._namespace = arguments, results, layouts, namespace

    def matching(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """Those that give ATen's bits on every draw."""
        for inputs in self._draws():
            expected = list(map(_bytes, self.aten(*inputs)))
            kernels = [each for each in kernels if all(map(torch.equal, expected, self._run(each, inputs)))]
            if not kernels:
                break
        return list(kernels)

    def seconds(self, kernels: Sequence[Kernel]) -> list[float]:
        """The best time of each, taken in turns."""
        inputs, best, rounds, begin = next(self._draws()), [math.inf] * len(kernels), 0, time.perf_counter()
        while rounds < 3 or time.perf_counter() - begin < _TIMING_S * len(kernels):
            rounds += 1
            for number, kernel in enumerate(kernels):
                start = time.perf_counter()
                kernel(*inputs)
                best[number] = min(best[number], time.perf_counter() - start)
        return best

    def aten(self, *inputs: Tensor) -> list[Tensor]:
        values = dict(zip(self._arguments, inputs, strict=True))
        exec(self._code, self._namespace, values)
        return [values[name] for name in self._results]

    def _run(self, kernel: Kernel, inputs: list[Tensor]) -> Iterator[Tensor]:
        results = kernel(*inputs)
        return map(_bytes, results if len(self._results) > 1 else [results])

    def _draws(self) -> Iterator[list[Tensor]]:
        generator = torch.Generator().manual_seed(0)
        layouts = [self._layouts[name] for name in self._arguments]
        fewest = min(math.prod(self._layouts[name].shape) for name in self._results)
        # The magnitude, and the share of special values. One NaN can hide a whole row, so some have a single one.
        kinds = [(1.0, 0.0), (1.0, 0.2)]
        if max(self._layouts[name].extent for name in (*self._arguments, *self._results)) < _LARGE:
            kinds += [(1.0, 0.0)] * min(_ENOUGH_RESULTS // fewest, 32) + [(1.0, 1e-9)] * 4
            kinds += [(0.0, 0.0), (1e-25, 0.0), (30.0, 0.0)]
        for magnitude, share in kinds:
            yield [_random(layout, generator, magnitude, share) for layout in layouts]


def _random(layout: Layout, generator: torch.Generator, magnitude: float, special_share: float) -> Tensor:
    dtype = getattr(torch, layout.dtype)
    values = torch.randn(layout.extent, generator=generator, dtype=torch.promote_types(dtype, torch.float32))
    count = math.ceil(min(layout.extent, _LARGE) * special_share)
    places = torch.randint(layout.extent, (count,), generator=generator)
    values.mul_(magnitude)[places] = values.new_tensor(_SPECIAL_VALUES)[places % len(_SPECIAL_VALUES)]
    return values.to(dtype).as_strided(layout.shape, layout.strides)


def _bytes(tensor: Tensor) -> Tensor:
    return canonical_nans(tensor).flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
