"""A summary of where a step's time goes on a CPU, short enough for a prompt."""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from bench.worker.profiling.breakdown import Breakdown, Limits, cost_label
from bench.worker.profiling.kit_laps import Cost, Part, Stopwatch
from bench.worker.profiling.line_times import LineTimes, time_lines
from bench.worker.profiling.line_work import labelling_lines
from bench.worker.profiling.text import PRODUCTS, Rows, code_at
from bench.worker.profiling.zeros import Zeros

_FLOOR = re.compile(r"^(mm|addmm|bmm|baddbmm|matmul|blas|_grouped_mm|_scaled_mm)$|convolution|attention")
_COMMUNICATES = re.compile(r"\b(dist|c10d)\.|\.wait\(")


class CpuProfile:
    """`run` makes one step. `module` is the rank file, where the step is one."""

    def __init__(
        self, run: Callable[[], object], steps: int, module: ModuleType | None, is_costly: bool = False
    ) -> None:
        self._run, self._steps = run, steps
        self._ops: dict[str, Cost] = defaultdict(Cost)
        self._products: dict[str, Cost] = defaultdict(Cost)
        self._file = str(module.__file__) if module else ""
        self._diagnosis: list[str] = []
        # The better of two rounds, since speed drifts and the profiler first pays for new pages. Neither that nor
        # the watch on the lines shows in a costly step.
        is_timed_by_lines = is_costly and bool(module)
        rounds = [(self._profiled(), None if is_timed_by_lines else self._timed()) for _ in range(2 - is_costly)]
        self._times = time_lines(self._repeat, Path(self._file)) if module else LineTimes()
        self._breakdown = Breakdown(self._times, self._file, steps)
        watched = self._times.total, [each for laps in self._times.laps.values() for each in laps.items()]
        self._seconds, laps = min((timed or watched for _, timed in rounds), key=lambda timed: timed[0])
        self._count_aten(min((profiled for profiled, _ in rounds), key=lambda profiled: profiled[0])[1])
        self._aten_products_s = sum(cost.seconds for cost in self._products.values())
        for part, cost in laps:
            self._count(part.name, "kit ", " x ".join(map(str, part.shape)), cost)

    def diagnose(self, peak_tflops: float) -> None:
        """Step once more, to count each line's work and the zeros in its values."""
        zeros = Zeros(Path(self._file), self.line_seconds)
        with labelling_lines(Path(self._file), zeros.see) as self._breakdown.work:
            self._run()
        limits = self._breakdown.limits = Limits(peak_tflops * 1e12, _memory_bytes_per_second())
        self._diagnosis = [
            f"The limits are {limits.flops / 1e9:,.0f} GFLOPS, and {limits.bytes / 1e9:,.0f} GB/s to memory. A line's "
            "MB count each tensor that it names once, and a cache gives those faster.",
            *zeros.lines(),
        ]

    @property
    def floor_share(self) -> float:
        """The share of the step that matmuls, convolutions and attention take."""
        return sum(cost.seconds for cost in self._products.values()) / self._seconds

    @property
    def line_seconds(self) -> dict[int, float]:
        return {number: s / self._steps for (_, number), s in self._times.lines.items()}

    def text(self) -> str:
        rows = Rows(self._steps, self._seconds)
        lines = [rows.headline(), *rows.all(self._overview().items())]
        lines += [*self._breakdown.lines(), *self._diagnosis, *self._breakdown.orders()] if self._file else []
        for title, costs in (("Ops, by their own time:", self._ops), ("Matmuls and attention:", self._products)):
            labelled = {cost_label(name, cost, self._steps): cost.seconds for name, cost in costs.items()}
            lines += [title, *rows.largest(labelled)]
        return "\n".join(lines)

    def _overview(self) -> dict[str, float]:
        """It adds up to the step."""
        times, products_s = self._times, self.floor_share * self._seconds
        overview = {PRODUCTS: products_s, "ATen's other ops": max(self._aten_s - self._aten_products_s, 0)}
        if times.in_kernels:
            overview["the rest of the file's C++ kernels"] = max(
                times.in_kernels - products_s + self._aten_products_s, 0
            )
        if self._file:
            exposed_s = sum(s for (_, n), s in times.lines.items() if _COMMUNICATES.search(code_at(self._file, n)))
            overview["exposed communication"] = exposed_s * min(self._seconds / times.total, 1)
        # They come from different calls, so noise can make them more than the step.
        scale = min(self._seconds / sum(overview.values(), 1e-12), 1)
        overview = {label: scale * seconds for label, seconds in overview.items()}
        rest_s = max(self._seconds - sum(overview.values()), 0)
        return overview | {"dispatch overhead: Python, calls and allocation": rest_s}

    def _repeat(self) -> float:
        start = time.perf_counter()
        for _ in range(self._steps):
            self._run()
        return time.perf_counter() - start

    def _timed(self) -> tuple[float, list[tuple[Part, Cost]]]:
        with Stopwatch() as stopwatch:
            return self._repeat(), stopwatch.take()

    def _profiled(self) -> tuple[float, Any]:
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True, with_flops=True, acc_events=True) as log:
            return self._repeat(), log

    def _count_aten(self, log: Any) -> None:
        """Times are each op's own."""
        # What a collective's own thread does is part of the wait for it.
        ops = [event for event in log.events() if event.name.startswith("aten::")]
        own_s = sum(op.self_cpu_time_total for op in ops if op.thread == ops[0].thread) / 1e6
        self._aten_s: float = min(own_s, self._seconds)  # those calls may have been slower than the timed ones
        for event in log.key_averages(group_by_input_shape=True):
            if event.key.startswith("aten::"):
                shapes = " ".join(str(shape) for shape in event.input_shapes[:3] if shape)
                seconds = event.self_cpu_time_total / 1e6 * self._aten_s / (own_s or 1)
                self._count(event.key.removeprefix("aten::"), "", shapes, Cost(seconds, event.count, event.flops))

    def _count(self, name: str, owner: str, shape: str, cost: Cost) -> None:
        self._ops[owner + name] += Cost(cost.seconds, cost.calls)
        if _FLOOR.search(name):
            self._products[f"{owner}{name} {shape}"] += cost


def _memory_bytes_per_second() -> float:
    """Of reading and writing more than the caches hold."""
    floats, times = torch.zeros(24 << 20, dtype=torch.float32, device="cpu"), []
    for _ in range(3):
        start = time.perf_counter()
        floats.add_(1)
        times.append(time.perf_counter() - start)
    return 2 * floats.nbytes / min(times)
