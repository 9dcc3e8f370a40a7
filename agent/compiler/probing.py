"""Hold a kernel to the ATen calls that it would replace, on this machine."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from agent.compiler.program import Statement
from flatstep.files.layout import Layout
from flatstep.files.size import Point
from flatstep.workloads.digest import canonical_nans
from flatten.ir.listing import Line, print_lines

_SPECIAL_VALUES = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 3e38)
_ENOUGH_RESULTS = 4096  # two orders of summing can agree on a few by chance
_LARGE = 1 << 20
_PERIOD = 131_071  # of a larger tensor's values on a CPU, where drawing is slow. No row's length divides a prime.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Call = Callable[..., Any]
"""Takes tensors, and gives one or several."""


class Probe:
    """Draws inputs, and runs ATen on them."""

    def __init__(
        self,
        aten: Call,
        inputs: Sequence[Layout],
        results: Sequence[Layout],
        device: torch.device,
        points: Sequence[Point] = ({},),
    ) -> None:
        """`points` has the values of the named sizes, which the calls take after the tensors."""
        self.aten, self._device = aten, device
        self._inputs, self._results = ([layout.at(points[0]) for layout in each] for each in (inputs, results))
        self._sizes = list(points[0].values())
        # At the further sizes few draws do, since what is left to differ is mostly the order of a sum.
        self._further = [([layout.at(point) for layout in inputs], list(point.values())) for point in points[1:]]

    @classmethod
    def of(
        cls,
        statements: Sequence[Statement],
        arguments: Sequence[str],
        results: Sequence[str],
        layouts: Mapping[str, Layout],
        namespace: dict[str, Any],
        device: torch.device,
        points: Sequence[Point] = ({},),
    ) -> "Probe":
        sides = ([layouts[name] for name in side] for side in (arguments, results))
        return cls(
            as_call(statements, [*arguments, *points[0]], results, namespace), next(sides), next(sides), device, points
        )

    def matching(self, kernels: Sequence[Call]) -> list[Call]:
        """Those that give ATen's bits on every draw."""
        for inputs in itertools.chain(self.draws(), self.further_draws()):
            found = [_results(kernel, inputs) for kernel in kernels]  # first, since ATen may work in place
            expected = _results(self.aten, inputs)
            kernels = [each for each, ours in zip(kernels, found, strict=True) if all(map(torch.equal, expected, ours))]
            if not kernels:
                break
        return list(kernels)

    def draws(self) -> Iterator[list[Any]]:
        """The arguments of calls at the typical size."""
        return ([*tensors, *self._sizes] for tensors in self._tensors())

    def further_draws(self) -> Iterator[list[Any]]:
        """The same at the other sizes."""
        generator = torch.Generator(self._device).manual_seed(2)
        for layouts, sizes in self._further:
            largest = max(layout.extent for layout in layouts)
            for _ in range(min(1 + _ENOUGH_RESULTS // max(largest, 1), 16)):
                yield [*(self.draw(layout, generator, 1.0, 0.0) for layout in layouts), *sizes]

    def _tensors(self) -> Iterator[list[Tensor]]:
        generator = torch.Generator(self._device).manual_seed(0)
        fewest = min(math.prod(layout.shape) for layout in self._results)
        is_small = max(layout.extent for layout in (*self._inputs, *self._results)) < _LARGE
        # The magnitude, and the share of special values. One NaN can hide a whole row, so some have a single one.
        kinds = [(1.0, 0.0), (1.0, 0.2)]
        if is_small:
            kinds += [(1.0, 0.0)] * min(_ENOUGH_RESULTS // fewest, 32) + [(1.0, 1e-9)] * 4
        if is_small or self._device.type != "cpu":  # where large draws cost little
            kinds += [(0.0, 0.0), (1e-25, 0.0), (30.0, 0.0)]
        for magnitude, share in kinds:
            yield [self.draw(layout, generator, magnitude, share) for layout in self._inputs]

    def draw(self, layout: Layout, generator: torch.Generator, magnitude: float, special_share: float) -> Tensor:
        dtype = getattr(torch, layout.dtype)
        source: dict[str, Any] = {"generator": generator, "device": self._device}
        count = min(layout.extent, _PERIOD) if self._device.type == "cpu" else layout.extent
        values = torch.randn(count, dtype=torch.promote_types(dtype, torch.float32), **source)
        if count < layout.extent:
            values = values.repeat(-(-layout.extent // count))[: layout.extent]
        if dtype == torch.bool:
            return (values > 0).as_strided(layout.shape, layout.strides)
        places = torch.randint(layout.extent, (math.ceil(min(layout.extent, _LARGE) * special_share),), **source)
        values.mul_(magnitude)[places] = values.new_tensor(_SPECIAL_VALUES)[places % len(_SPECIAL_VALUES)]
        return values.to(dtype).as_strided(layout.shape, layout.strides)


def as_call(
    statements: Sequence[Statement], arguments: Sequence[str], results: Sequence[str], namespace: dict[str, Any]
) -> Call:
    """The statements as a function, which frees each value at its last use."""
    made = {name for statement in statements for name in statement.writes}
    lines = print_lines([Line(each.code, each.reads, each.writes) for each in statements], made - set(results))
    text = "\n".join([f"def aten_call({', '.join(arguments)}):", *lines, f"    return [{', '.join(results)}]"])
    scope: dict[str, Call] = {}
    exec(compile(text, "<probe>", "exec"), namespace, scope)
    return scope["aten_call"]


def _results(call: Call, inputs: list[Any]) -> list[Tensor]:
    """As integers, which are equal only if the bits are."""
    results = call(*inputs)
    tensors = [results] if isinstance(results, Tensor) else results
    return [canonical_nans(each).view(_INTEGERS[each.itemsize]) for each in tensors]
