"""Print `step`, which calls the functions in order. Consecutive calls that are wired alike become a loop."""

import re
from collections import Counter
from dataclasses import dataclass, field

from flatten.folding.functions import Call
from flatten.folding.names import Names
from flatten.listing import INDENT
from flatten.trace import Trace


@dataclass
class _Run:
    """Calls of one function. Each argument is the same in all, or is a result of the call before."""

    calls: list[Call]
    carried: dict[int, int] = field(default_factory=dict)
    """Which result, by position, each carried argument takes."""


def print_step(trace: Trace, calls: list[Call]) -> str:
    driver = _Driver(trace, calls)
    if trace.units:
        head = ["def step(shards, batch, grad_loss, groups):", "weights, saved, grads = dict(shards), {}, {}"]
        body = ['unshard("", weights, shards, groups)', *driver.lines(), 'reduce_grads("", grads, groups)']
    else:
        head = ["def step(weights, batch, grad_loss, groups):", "saved, grads = {}, {}"]
        body = driver.lines()
    lines = [head[1], *body, f"return {driver.names[trace.loss]}, grads"]
    return "\n".join(["@torch.no_grad()", head[0], *(INDENT + line for line in lines)])


def print_prefixes(prefixes: list[str]) -> tuple[str, str]:
    """A `for` clause over these blocks, and the expression for one block's prefix inside it."""
    matches = [re.fullmatch(r"((?:[\w.]*\.)?)(0|[1-9]\d*)\.", prefix) for prefix in prefixes]
    indices = [int(match[2]) for match in matches if match and matches[0] and match[1] == matches[0][1]]
    if matches[0] and len(indices) == len(prefixes):
        span = range(min(indices), max(indices) + 1)
        text = f"range({span.start}, {span.stop})" if span.start else f"range({span.stop})"
        for order, spelling in ((span, text), (reversed(span), f"reversed({text})")):
            if indices == list(order):
                return f"for i in {spelling}", f'f"{matches[0][1]}{{i}}."'
    return f"for layer in {prefixes}", "layer"


class _Driver:
    def __init__(self, trace: Trace, calls: list[Call]) -> None:
        self._trace, self._calls = trace, calls
        self.names = {trace.grad_loss: "grad_loss"}
        self._namer = Names(["grad_loss", *(call.function for call in calls)])
        self._readers = Counter([trace.loss, *(value for call in calls for value in call.segment.arguments)])
        self._unit_of = {name: prefix for prefix, shapes in trace.units.items() for name in shapes}
        self._last_to_write = {unit: call.segment for call in calls for unit in self._units(call, "grad")}

    def lines(self) -> list[str]:
        runs: list[_Run] = []
        for call in self._calls:
            if not (runs and self._extend(runs[-1], call)):
                runs.append(_Run([call]))
        return [line for run in runs for line in self._print_run(run)]

    def _extend(self, run: _Run, call: Call) -> bool:
        before = run.calls[-1]
        if not (call.segment.prefix and before.segment.prefix) or call.function != before.function:
            return False
        if self._sharding(call, "layer") != self._sharding(before, "layer"):
            return False
        carried = {}
        for position, (value, earlier) in enumerate(zip(call.segment.arguments, before.segment.arguments, strict=True)):
            if value in before.segment.results:
                carried[position] = before.segment.results.index(value)
            elif value != earlier:
                return False
        # The next turn of the loop overwrites the results, so nothing later may want them.
        only_here = all(
            value in call.segment.arguments and self._readers[value] == 1 for value in before.segment.results
        )
        if not only_here or (len(run.calls) > 1 and carried != run.carried):
            return False
        run.calls.append(call)
        run.carried = carried
        return True

    def _print_run(self, run: _Run) -> list[str]:
        first, last = run.calls[0], run.calls[-1]
        arguments = [self.names[value] for value in first.segment.arguments]
        for call in run.calls:
            self._readers.subtract(call.segment.arguments)
        spent = [self.names[v] for v in first.segment.arguments if not self._readers[v] and v != self._trace.grad_loss]
        lines, results = [], dict[int, str]()
        for position, result in run.carried.items():
            if arguments[position] in spent:
                spent.remove(arguments[position])
            else:  # it is needed after the loop, or by every turn
                copy = self._namer.new(arguments[position])
                lines.append(f"{copy} = {arguments[position]}")
                arguments[position] = copy
            results[result] = arguments[position]
        for result, value in enumerate(last.segment.results):
            lone = "grad" if last.segment.backward else "x"
            hint = lone if len(last.result_names) == 1 and value != self._trace.loss else last.result_names[result]
            self.names[value] = results.get(result) or self._namer.new(hint)

        layer = "layer" if len(run.calls) > 1 else f'"{first.segment.prefix}"'
        context = [layer if name == "layer" else name for name in first.context]
        targets = ", ".join(self.names[value] for value in last.segment.results)
        statement = f"{targets}{' = ' if targets else ''}{first.function}({', '.join([*context, *arguments])})"
        before, after = self._sharding(first, layer)
        body = [*before, statement, *after]
        if len(run.calls) > 1:
            clause, prefix = print_prefixes([call.segment.prefix or "" for call in run.calls])
            body = [f"layer = {prefix}", *body] if prefix != "layer" else body
            body = [f"{clause}:", *(INDENT + line for line in body)]
        return [*lines, *body, *([f"del {', '.join(spent)}"] if spent else [])]

    def _units(self, call: Call, kind: str) -> list[str]:
        """The blocks whose weights a call reads or whose gradients it writes. The root stays gathered."""
        units = (self._unit_of.get(node.key) for node in call.segment.nodes if node.kind == kind)
        return list(dict.fromkeys(filter(None, units)))

    def _sharding(self, call: Call, own_unit: str) -> tuple[list[str], list[str]]:
        """The fsdp statements before and after a call."""

        def spell(unit: str) -> str:
            return own_unit if unit == call.segment.prefix else f'"{unit}"'

        read = [spell(unit) for unit in self._units(call, "weight")]
        done = [spell(unit) for unit in self._units(call, "grad") if self._last_to_write[unit] is call.segment]
        before = [f"unshard({unit}, weights, shards, groups)" for unit in read]
        after = [f"reshard({unit}, weights)" for unit in read]
        return before, after + [f"reduce_grads({unit}, grads, groups)" for unit in done]
