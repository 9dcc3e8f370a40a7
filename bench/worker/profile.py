"""A summary of where a step's time goes, short enough for a prompt."""

import linecache
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.profiler import ProfilerActivity, profile

from bench.worker.kit_laps import Lap, kit_laps
from bench.worker.line_times import time_lines

_ROWS = 12
_FLOOR = re.compile(r"^(mm|addmm|bmm|baddbmm|matmul|blas|_grouped_mm|_scaled_mm)$|convolution|attention")
_COMMUNICATES = re.compile(r"\b(dist|c10d)\.|\.wait\(")


@dataclass
class _Cost:
    seconds: float = 0.0
    calls: int = 0
    flops: float = 0.0

    def add(self, seconds: float, calls: int, flops: float) -> None:
        self.seconds, self.calls, self.flops = self.seconds + seconds, self.calls + calls, self.flops + flops


class Profile:
    """`run` makes one step. `module` is the rank file, where the step is one."""

    def __init__(self, run: Callable[[], object], steps: int, module: ModuleType | None, on_gpu: bool) -> None:
        self._run, self._steps, self._on_gpu = run, steps, on_gpu
        self._ops: dict[str, _Cost] = defaultdict(_Cost)
        self._products: dict[str, _Cost] = defaultdict(_Cost)
        self._exposed_s = self._aten_s = 0.0
        # The better of two rounds, since speed drifts and the profiler first pays for new pages.
        rounds = [(self._profiled(), self._timed()) for _ in range(2)]
        self._seconds, laps = min((timed for _, timed in rounds), key=lambda timed: timed[0])
        self._count_aten(min((profiled for profiled, _ in rounds), key=lambda profiled: profiled[0])[1])
        for lap in laps:
            self._count(lap.name, "kit ", lap.shape, lap.seconds, lap.calls, lap.flops)
        self._file = module and module.__file__
        self._times = time_lines(self._repeat, Path(self._file)) if self._file else None

    @property
    def floor_share(self) -> float:
        """The share of the step that matmuls, convolutions and attention take."""
        return sum(cost.seconds for cost in self._products.values()) / self._seconds

    def text(self) -> str:
        lines = [f"A step takes {self._seconds * 1e3 / self._steps:.2f} ms. Each table is from calls of its own."]
        lines += self._rows(self._overview().items())
        if self._times:
            functions: dict[str, float] = defaultdict(float)
            for (function, _), seconds in self._times.lines.items():
                functions[f"{function}, {self._times.calls[function] / self._steps:g} calls"] += seconds
            lines += ["Functions, by the host's time in their own lines:", *self._largest(functions)]
            by_line = {f"line {n}: {self._code(n)}": seconds for (_, n), seconds in self._times.lines.items()}
            lines += ["Lines:", *self._largest(by_line)]
        for title, costs in (("Ops, by their own time:", self._ops), ("Matmuls and attention:", self._products)):
            lines += [title, *self._largest({self._label(name, cost): cost.seconds for name, cost in costs.items()})]
        return "\n".join(lines)

    def _overview(self) -> dict[str, float]:
        overview = {
            "the floor: matmuls, convolutions and attention, in ATen or timed by the kit": self.floor_share
            * self._seconds
        }
        kernels_s, exposed_s = 0.0, self._exposed_s
        if self._times and not self._on_gpu:
            kernels_s = self._times.in_kernels
            exposed_s = sum(s for (_, n), s in self._times.lines.items() if _COMMUNICATES.search(self._code(n)))
            exposed_s *= min(self._seconds / sum(self._times.lines.values()), 1)  # waits differ from call to call
        if kernels_s:
            overview["in the file's C++ kernels, their part of the floor included"] = kernels_s
        if self._times or self._on_gpu:
            overview["exposed communication"] = exposed_s
        # Watching the lines only adds time, so where those calls were the faster, the others met with noise.
        whole_s = (
            min(self._seconds, sum(self._times.lines.values())) if self._times and not self._on_gpu else self._seconds
        )
        overhead_s = whole_s - self._aten_s - kernels_s - exposed_s
        return overview | {"dispatch overhead: Python, calls and allocation": max(overhead_s, 0)}

    def _repeat(self) -> float:
        start = time.perf_counter()
        for _ in range(self._steps):
            self._run()
        return time.perf_counter() - start

    def _timed(self) -> tuple[float, list[Lap]]:
        with kit_laps() as laps:
            return self._repeat(), laps

    def _profiled(self) -> tuple[float, Any]:
        with profile(activities=activities(self._on_gpu), record_shapes=True, with_flops=True, acc_events=True) as log:
            return self._repeat(), log

    def _count_aten(self, log: Any) -> None:
        """Times are each op's own, on the device that does the work."""
        for event in log.key_averages(group_by_input_shape=True):
            if event.device_type.name == "CPU" and event.key.startswith("aten::"):  # a GPU kernel counts for its op
                microseconds = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
                shapes = " ".join(str(shape) for shape in event.input_shapes[:3] if shape)
                self._count(event.key.removeprefix("aten::"), "", shapes, microseconds / 1e6, event.count, event.flops)
        self._aten_s = sum(cost.seconds for cost in self._ops.values())
        if not self._on_gpu and (ops := [event for event in log.events() if event.name.startswith("aten::")]):
            # What a collective's own thread does is part of the wait for it.
            self._aten_s = sum(op.self_cpu_time_total for op in ops if op.thread == ops[0].thread) / 1e6
        if not self._on_gpu and self._aten_s > self._seconds:  # those calls were slower than the timed ones
            for cost in (*self._ops.values(), *self._products.values()):
                cost.seconds *= self._seconds / self._aten_s
        kernels = [event for event in log.events() if event.device_type.name == "CUDA"]
        computing = [event for event in kernels if "nccl" not in event.name.lower()]
        self._exposed_s = (_covered(kernels) - _covered(computing)) / 1e6

    def _count(self, name: str, owner: str, shape: str, seconds: float, calls: int, flops: float) -> None:
        self._ops[owner + name].add(seconds, calls, 0)
        if _FLOOR.search(name):
            self._products[f"{owner}{name} {shape}"].add(seconds, calls, flops)

    def _label(self, name: str, cost: _Cost) -> str:
        rate = f", {cost.flops / cost.seconds / 1e9:,.0f} GFLOPS" if cost.flops and cost.seconds else ""
        return f"{name}, {cost.calls / self._steps:g} calls{rate}"

    def _code(self, line: int) -> str:
        code = re.split(r"; del |  # ", linecache.getline(str(self._file), line).strip())[0]
        return (code.partition(" = ")[2] or code)[:80]

    def _largest(self, seconds: dict[str, float]) -> list[str]:
        return self._rows(sorted(seconds.items(), key=lambda item: -item[1])[:_ROWS])

    def _rows(self, rows: Iterable[tuple[str, float]]) -> list[str]:
        return [f"{s * 1e3 / self._steps:10.3f} ms {s / self._seconds:4.0%}  {label}" for label, s in rows]


def activities(on_gpu: bool) -> list[ProfilerActivity]:
    return [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]


def _covered(events: list[Any]) -> float:
    """The microseconds in which at least one of the events is under way."""
    total = reached = 0.0
    for start, end in sorted((event.time_range.start, event.time_range.end) for event in events):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total
