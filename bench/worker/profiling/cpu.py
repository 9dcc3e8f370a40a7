"""A summary of where a step's time goes on a CPU, short enough for a prompt."""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.profiler import ProfilerActivity, profile

from bench.worker.profiling.kit_laps import Lap, kit_laps
from bench.worker.profiling.line_times import LineTimes, time_lines
from bench.worker.profiling.text import Rows, code_at

_FLOOR = re.compile(r"^(mm|addmm|bmm|baddbmm|matmul|blas|_grouped_mm|_scaled_mm)$|convolution|attention")
_COMMUNICATES = re.compile(r"\b(dist|c10d)\.|\.wait\(")


@dataclass
class _Cost:
    seconds: float = 0.0
    calls: int = 0
    flops: float = 0.0

    def add(self, seconds: float, calls: int, flops: float) -> None:
        self.seconds, self.calls, self.flops = self.seconds + seconds, self.calls + calls, self.flops + flops


class CpuProfile:
    """`run` makes one step. `module` is the rank file, where the step is one."""

    def __init__(
        self, run: Callable[[], object], steps: int, module: ModuleType | None, is_costly: bool = False
    ) -> None:
        self._run, self._steps = run, steps
        self._ops: dict[str, _Cost] = defaultdict(_Cost)
        self._products: dict[str, _Cost] = defaultdict(_Cost)
        self._aten_s = 0.0
        self._file = str(module.__file__) if module else ""
        self._times: LineTimes | None = None
        # The better of two rounds, since speed drifts and the profiler first pays for new pages. Neither that nor
        # the watch on the lines shows in a costly step.
        rounds = [(self._profiled(), self._timed(watches_lines=is_costly)) for _ in range(1 if is_costly else 2)]
        self._seconds, laps = min((timed for _, timed in rounds), key=lambda timed: timed[0])
        self._count_aten(min((profiled for profiled, _ in rounds), key=lambda profiled: profiled[0])[1])
        for lap in laps:
            self._count(lap.name, "kit ", lap.shape, lap.seconds, lap.calls, lap.flops)
        if not is_costly:
            self._timed(watches_lines=True)

    @property
    def floor_share(self) -> float:
        """The share of the step that matmuls, convolutions and attention take."""
        return sum(cost.seconds for cost in self._products.values()) / self._seconds

    @property
    def line_seconds(self) -> dict[int, float]:
        return {number: s / self._steps for (_, number), s in self._times.lines.items()} if self._times else {}

    def text(self) -> str:
        rows = Rows(self._steps, self._seconds)
        lines = [rows.headline(), *rows.all(self._overview().items())]
        if self._times:
            functions: dict[str, float] = defaultdict(float)
            for (function, _), seconds in self._times.lines.items():
                functions[f"{function}, {self._times.calls[function] / self._steps:g} calls"] += seconds
            lines += ["Functions, by the host's time in their own lines:", *rows.largest(functions)]
            by_line = {f"line {n}: {code_at(self._file, n)}": s for (_, n), s in self._times.lines.items()}
            lines += ["Lines:", *rows.largest(by_line)]
        for title, costs in (("Ops, by their own time:", self._ops), ("Matmuls and attention:", self._products)):
            lines += [title, *rows.largest({self._label(name, cost): cost.seconds for name, cost in costs.items()})]
        return "\n".join(lines)

    def _overview(self) -> dict[str, float]:
        floor = "the floor: matmuls, convolutions and attention, in ATen or timed by the kit"
        overview, outside_s = {floor: self.floor_share * self._seconds}, self._seconds - self._aten_s
        if times := self._times:
            watched_s = sum(times.lines.values())
            exposed_s = sum(s for (_, n), s in times.lines.items() if _COMMUNICATES.search(code_at(self._file, n)))
            exposed_s *= min(self._seconds / watched_s, 1)  # waits differ from call to call
            if times.in_kernels:
                overview["in the file's C++ kernels, their part of the floor included"] = times.in_kernels
            overview["exposed communication"] = exposed_s
            # Watching the lines only adds time, so where those calls were the faster, the others met with noise.
            outside_s = min(self._seconds, watched_s) - self._aten_s - times.in_kernels - exposed_s
        return overview | {"dispatch overhead: Python, calls and allocation": max(outside_s, 0)}

    def _repeat(self) -> float:
        start = time.perf_counter()
        for _ in range(self._steps):
            self._run()
        return time.perf_counter() - start

    def _timed(self, watches_lines: bool) -> tuple[float, list[Lap]]:
        with kit_laps() as laps:
            start = time.perf_counter()
            if watches_lines and self._file:
                self._times = time_lines(self._repeat, Path(self._file))
            else:
                self._repeat()
            return time.perf_counter() - start, laps

    def _profiled(self) -> tuple[float, Any]:
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True, with_flops=True, acc_events=True) as log:
            return self._repeat(), log

    def _count_aten(self, log: Any) -> None:
        """Times are each op's own."""
        for event in log.key_averages(group_by_input_shape=True):
            if event.key.startswith("aten::"):
                shapes = " ".join(str(shape) for shape in event.input_shapes[:3] if shape)
                seconds = event.self_cpu_time_total / 1e6
                self._count(event.key.removeprefix("aten::"), "", shapes, seconds, event.count, event.flops)
        # What a collective's own thread does is part of the wait for it.
        ops = [event for event in log.events() if event.name.startswith("aten::")]
        self._aten_s = sum(op.self_cpu_time_total for op in ops if op.thread == ops[0].thread) / 1e6
        if self._aten_s > self._seconds:  # those calls were slower than the timed ones
            for cost in (*self._ops.values(), *self._products.values()):
                cost.seconds *= self._seconds / self._aten_s

    def _count(self, name: str, owner: str, shape: str, seconds: float, calls: int, flops: float) -> None:
        self._ops[owner + name].add(seconds, calls, 0)
        if _FLOOR.search(name):
            self._products[f"{owner}{name} {shape}"].add(seconds, calls, flops)

    def _label(self, name: str, cost: _Cost) -> str:
        rate = f", {cost.flops / cost.seconds / 1e9:,.0f} GFLOPS" if cost.flops and cost.seconds else ""
        return f"{name}, {cost.calls / self._steps:g} calls{rate}"
