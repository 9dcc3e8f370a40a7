"""The GPU, as the compiler sees it."""

from collections.abc import Mapping

import torch

from agent.compiler import NotApplicable
from agent.compiler.backend import Rendered, Times
from agent.compiler.cuda import numerics, renderer, rows, stopwatch
from agent.compiler.ops import Op
from agent.compiler.probing import Call, Probe
from agent.compiler.trees import Kernel, Rule
from flatstep.files.layout import Layout

_LEAST_GAIN = 1.03


class Cuda:
    """The `Backend` of NVIDIA's GPUs."""

    device = torch.device("cuda")
    most_statements = 64
    shares_loads = True

    def __init__(self) -> None:
        if torch.version.hip:
            raise NotApplicable("its kernels are for NVIDIA's GPUs")

    def rules(self, op: Op, results: list[Layout | None], layouts: Mapping[str, Layout]) -> list[Rule] | None:
        rule = numerics.rule_for(op, results[0], layouts) if len(results) == 1 and results[0] else None
        return [rule] if rule else rows.rules_for(op, results, layouts)

    def render(self, kernel: Kernel) -> Rendered:
        return renderer.render(kernel)

    def is_worthwhile(self, probe: Probe, kernel: Call) -> Times:
        aten_s, kernel_s = stopwatch.seconds([probe.aten, kernel], next(probe.draws()))
        return Times(aten_s, kernel_s, _LEAST_GAIN)
