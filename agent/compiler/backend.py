"""What the compiler asks of a device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from agent.compiler.ops import Op
from agent.compiler.probing import Call, Probe
from agent.compiler.trees import Kernel, Rule
from flatstep.files.layout import Layout


class Rendered(NamedTuple):
    """A kernel as source. It names no variable of the file, so like kernels are equal."""

    head: str
    """What stands before its name."""
    body: str
    launch: tuple[tuple[str, int | str], ...] = ()
    """The keywords that the library's `kernel` takes after the signature."""

    def definition(self, name: str) -> str:
        return f"{self.head} {name}{self.body}"


@dataclass(frozen=True)
class Times:
    """What a kernel and the ATen calls that it would replace have taken. It is true if the kernel gains enough."""

    aten_s: float
    kernel_s: float
    least_gain: float

    def __bool__(self) -> bool:
        return self.aten_s >= self.least_gain * self.kernel_s

    def __str__(self) -> str:
        return f"{self.kernel_s * 1e6:,.0f} microseconds against ATen's {self.aten_s * 1e6:,.0f}"


class Backend(Protocol):
    """A device's numerics, renderer and stopwatch."""

    device: torch.device
    most_statements: int
    """In one kernel."""
    shares_loads: bool
    """Whether a kernel's outputs are computed together, so that two readers of one tensor gain by being fused."""

    def rules(self, op: Op, results: list[Layout | None], layouts: Mapping[str, Layout]) -> list[Rule] | None:
        """One for each result, with ATen's bits. None if the op, or this use of it, is not in the table."""

    def render(self, kernel: Kernel) -> Rendered:
        """Raises `Unfusable`."""

    def is_worthwhile(self, probe: Probe, kernel: Call) -> bool | Times:
        """Whether to keep a kernel that has ATen's bits. A device that decides by a stopwatch gives its times."""
