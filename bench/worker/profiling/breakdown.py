"""A CPU step's time by function, by line, and by what a line's C++ calls. Each level adds up to the one above it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from bench.worker.profiling.kit_laps import Cost, Order, Part
from bench.worker.profiling.line_times import LineTimes
from bench.worker.profiling.line_work import LABEL, Work
from bench.worker.profiling.text import Rows, code_at

_LEAST_SHARE = 0.004  # of the step, for a row within a function
_MOST_ROWS = 16  # within another


class Limits(NamedTuple):
    """What one rank of the machine can do in a second."""

    flops: float
    bytes: float


class _Entry(NamedTuple):
    label: str
    seconds: float
    inside: "list[_Entry]"


@dataclass
class Breakdown:
    """With the `work` of each line and the machine's `limits`, a line also says how fast it could be."""

    times: LineTimes
    file: str
    steps: int
    work: Mapping[str, Work] = field(default_factory=dict)
    limits: Limits | None = None

    def lines(self) -> list[str]:
        functions: dict[str, list[_Entry]] = defaultdict(list)
        for (function, number), seconds in self.times.lines.items():
            laps = self.times.laps.get(number, {})
            parts = [_Entry(self._part(part, cost), cost.seconds, []) for part, cost in laps.items()]
            functions[function].append(_Entry(self._line(number, laps.values()), seconds, parts))
        entries = [
            _Entry(f"{name}, {self.times.calls[name] / self.steps:g} calls", sum(x.seconds for x in lines), lines)
            for name, lines in functions.items()
        ]
        entries.append(_Entry("outside the file", self.times.outside, []))
        rows = Rows(self.steps, self.times.total)
        title = (
            f"Functions, their lines, and what is inside those, in a watched step of {rows.milliseconds:.2f} ms. "
            "A product's shape is m x k x n:"
        )
        return [title, *rows.all(self._flattened(entries, self.times.total, ""))]

    def orders(self) -> list[str]:
        """How the BLAS sums the costliest products, as far as the kit has tried them."""
        seconds: dict[tuple[int, Order], float] = defaultdict(float)
        shapes: dict[tuple[int, Order], set[str]] = defaultdict(set)
        for part, cost in (each for laps in self.times.laps.values() for each in laps.items()):
            if part.order:
                seconds[part.shape[1], part.order] += cost.seconds
                shapes[part.shape[1], part.order].add(" x ".join(map(str, part.shape)))
        costliest = sorted(seconds, key=lambda key: -seconds[key])[:_MOST_ROWS]
        rows = [f"  {', '.join(sorted(shapes[key])[:4])}: {_order_text(*key)}" for key in sorted(costliest)]
        title = "The BLAS's order. A result is one chain of FMAs along k in each block, and the blocks are added to c:"
        return [title, *rows] if rows else []

    def _flattened(self, entries: list[_Entry], whole_s: float, indent: str) -> Iterator[tuple[str, float]]:
        least_s = _LEAST_SHARE * self.times.total if indent else 0
        shown = sorted((each for each in entries if each.seconds >= least_s), key=lambda each: -each.seconds)
        del shown[_MOST_ROWS:]
        for each in shown:
            yield indent + each.label, each.seconds
            yield from self._flattened(each.inside, each.seconds, f"{indent}  ")
        if shown and (rest_s := whole_s - sum(each.seconds for each in shown)) > 1e-7:
            yield f"{indent}the rest", rest_s

    def _line(self, number: int, laps: Iterable[Cost]) -> str:
        label, work = f"line {number}: {code_at(self.file, number)}", self.work.get(f"{LABEL}{number}")
        if not (work and self.limits):
            return label
        flops = work.flops + sum(each.flops - each.left_out_flops for each in laps) / self.steps
        least_s = max(flops / self.limits.flops, work.bytes / self.limits.bytes)
        if least_s < _LEAST_SHARE * self.times.total / self.steps / 100:  # its tensors come by address, or are tiny
            return label
        arithmetic = f"{flops / 1e9:.3g} GFLOP, " if flops else ""
        return f"{label} [{arithmetic}{work.bytes / 1e6:,.1f} MB, so {least_s * 1e3:.3g} ms at the limits]"

    def _part(self, part: Part, cost: Cost) -> str:
        name = " ".join(filter(None, [part.name, " x ".join(map(str, part.shape))]))
        return cost_label(name, cost, self.steps)


def cost_label(name: str, cost: Cost, steps: int) -> str:
    """The rate is that of the arithmetic that was done."""
    left_out = f", {cost.left_out_flops / cost.flops:.0%} left out as zeros" if cost.left_out_flops else ""
    done = cost.flops - cost.left_out_flops
    rate = f", {done / cost.seconds / 1e9:,.0f} GFLOPS" if cost.flops and cost.seconds else ""
    return f"{name}, {cost.calls / steps:g} calls{rate}{left_out}"


def _order_text(terms: int, order: Order) -> str:
    if not order.block:
        return "the kit knows no order with these bits, and calls the BLAS"
    lengths: list[int] = []
    while left := terms - sum(lengths):
        is_halved = order.even_end and order.block < left < 2 * order.block
        lengths.append((left + 1) // 2 if is_halved else min(left, order.block))
    blocks = [f"{len(lengths) - 2} * {order.block}", *lengths[-2:]] if len(lengths) > 3 else lengths
    return f"k = {' + '.join(map(str, blocks))}" + (", and a result of -0 becomes 0" if order.onto_zero else "")
