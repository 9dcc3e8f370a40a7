"""Where a step's time goes on a GPU, short enough for a prompt."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.worker.profiling.gpu_trace import KernelLaunch, busy_seconds, chrome_trace, gaps, read_launches
from bench.worker.profiling.line_work import LABEL, Work, labelling_lines
from bench.worker.profiling.text import PRODUCTS, Rows, code_at
from bench.worker.profiling.zeros import Zeros

# Inductor names its pointwise kernels after their neighbours, attention among them.
_FLOOR = re.compile(r"^(?!triton_(poi|red|per)).*(gemm|gemv|nvjet|matmul|flash|fmha|sdpa|attention)", re.I)
_DECORATION = re.compile(r"\bvoid |\b\w+::|\(anonymous namespace\)::|\{lambda[^}]*\}")
_MOST_LINES = 30
_MOST_GAPS = 5


class GpuProfile:
    """`run` makes one step and waits for the device."""

    def __init__(self, run: Callable[[], object], steps: int) -> None:
        self._run = run
        for _ in range(2):  # a graph is captured by the second call
            run()
        start = time.perf_counter()
        self._repeat(steps)
        self._rows = Rows(steps, time.perf_counter() - start)
        self._launches = read_launches(chrome_trace(lambda: self._repeat(steps), on_gpu=True), LABEL)
        self._file = ""
        self._labelled: list[KernelLaunch] = []
        self._work: dict[str, Work] = {}
        self._diagnosis: list[str] = []

    def add_lines(self, file: Path) -> None:
        """Step again, and see which line of the rank file launches what. No graph may be replayed now."""

        def labelled() -> None:
            with labelling_lines(file) as self._work:
                self._repeat(self._rows.steps)

        self._file, self._labelled = str(file), read_launches(chrome_trace(labelled, on_gpu=True), LABEL)

    def diagnose(self) -> None:
        """After `add_lines`: step once more, to count the zeros in the costly lines' values."""
        zeros = Zeros(Path(self._file), self.line_seconds)
        with labelling_lines(Path(self._file), zeros.see):
            self._run()
        self._diagnosis = zeros.lines()

    @property
    def floor_share(self) -> float:
        """The share of the step that matmuls, convolutions and attention take."""
        with_flops = {each.name for each in self._labelled if each.label and self._work[each.label].flops}
        floor = [each for each in self._launches if each.name in with_flops or _FLOOR.search(each.name)]
        return busy_seconds(floor) / self._rows.seconds

    @property
    def line_seconds(self) -> dict[int, float]:
        by_label = _sums((each.label, each.seconds) for each in self._labelled if each.label)
        return {int(label.removeprefix(LABEL)): seconds / self._rows.steps for label, seconds in by_label.items()}

    def text(self) -> str:
        rows, launches = self._rows, self._launches
        if not launches:
            return f"{rows.headline()} The profiler saw no kernel: CUPTI may be missing, or in use by another tool."
        counts = Counter(_short(each.name) for each in launches)
        kernels = _sums((_short(each.name), each.seconds) for each in launches)
        idle = _sums((f"before {_short(launch.name)}", seconds) for seconds, launch in gaps(launches))
        lines = [rows.headline(), *rows.all(self._overview().items()), "Kernels:"]
        lines += rows.largest({f"{name}, {counts[name] / rows.steps:g} launches": s for name, s in kernels.items()})
        if by_label := _sums((each.label, each.seconds) for each in self._labelled if each.label):
            lines.append("Lines, by the device's time. GB/s is as if each tensor were read or written once:")
            lines += rows.largest({self._line(label, s): s for label, s in by_label.items()}, _MOST_LINES)
        return "\n".join(
            [*lines, *self._diagnosis, "Idle gaps, which the profiler widens:", *rows.largest(idle, _MOST_GAPS)]
        )

    def _repeat(self, steps: int) -> None:
        for _ in range(steps):
            self._run()

    def _overview(self) -> dict[str, float]:
        whole_s, busy_s = self._rows.seconds, busy_seconds(self._launches)
        computing_s = busy_seconds([each for each in self._launches if "nccl" not in each.name.lower()])
        count = len(self._launches) / self._rows.steps
        return {
            PRODUCTS: self.floor_share * whole_s,
            "other kernels, copies and fills": computing_s - self.floor_share * whole_s,
            "exposed communication": busy_s - computing_s,
            f"idle: waits for the host, and gaps between {count:g} launches": max(whole_s - busy_s, 0),
        }

    def _line(self, label: str, seconds: float) -> str:
        work, code = self._work[label], code_at(self._file, int(label.removeprefix(LABEL)))
        if work.flops and seconds:
            return f"{label}: {code}, {work.flops / seconds / 1e12:,.0f} TFLOPS"
        return f"{label}: {code}" + (f", {work.bytes / seconds / 1e9:,.0f} GB/s" if work.bytes and seconds else "")


def _sums(items: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for key, seconds in items:
        sums[key] += seconds
    return sums


def _short(name: str) -> str:
    """A C++ name without its namespaces."""
    return _DECORATION.sub("", name)[:100]
