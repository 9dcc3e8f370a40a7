"""The CPU, as the compiler sees it."""

from collections.abc import Mapping

import torch

from agent.compiler.backend import Rendered
from agent.compiler.cpu import numerics, renderer
from agent.compiler.ops import Op
from agent.compiler.probing import Call, Probe
from agent.compiler.trees import Kernel, Rule
from flatstep.files.layout import Layout


class Cpu:
    """The `Backend` of CPUs."""

    device = torch.device("cpu")
    most_statements = 32
    shares_loads = False

    def rules(self, op: Op, results: list[Layout | None], layouts: Mapping[str, Layout]) -> list[Rule] | None:
        rule = numerics.rule_for(op, results[0], layouts) if len(results) == 1 and results[0] else None
        return [rule] if rule else None

    def render(self, kernel: Kernel) -> Rendered:
        return renderer.render(kernel, torch.get_num_threads())

    def is_worthwhile(self, probe: Probe, kernel: Call) -> bool:
        return True  # even a kernel for one op lets the native driver stay in C++
