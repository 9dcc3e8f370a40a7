"""Print `step` or its two halves, which call the functions in order. Calls in a row that are alike become a loop."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from flatten.folding.functions import FunctionCall, Functions
from flatten.folding.segments import Segment
from flatten.ir.listing import INDENT
from flatten.ir.names import Names
from flatten.ir.trace import Trace, Variant


@dataclass
class _Loop:
    """Calls of one function. Each argument is the same in all, or is a result of the call before."""

    calls: list[FunctionCall]
    carried: dict[int, int] = field(default_factory=dict)
    """Which result, by position, each carried argument takes."""


def print_step(trace: Trace, functions: Functions) -> str:
    head = ["def step(weights, batch, grad_loss, groups):", "saved, grads = {}, {}"]
    if any(packing.gathers for packing in trace.packings):
        head = ["def step(shards, batch, grad_loss, groups):", "weights, saved, grads = dict(shards), {}, {}"]
    body = _step_lines(trace, functions)
    if trace.second:
        body[:0] = _under(_condition(trace.second, functions), _step_lines(trace.second.trace, functions))
    return _function(head[0], [*_reading_sizes(trace), head[1], *body])


def _step_lines(trace: Trace, functions: Functions) -> list[str]:
    driver = _Driver(trace, calls := functions.calls(trace))
    body = driver.lines(calls)
    if trace.packings:
        if trace.packings[0].gathers:
            body.insert(0, 'unshard("", weights, shards, groups)')
        body.append('reduce_grads("", grads, groups)')
    return [*body, f"return {driver.names[trace.loss]}, grads"]


def print_halves(trace: Trace, functions: Functions, more: str) -> list[str]:
    """`more` follows the parameters of each."""
    forward, backward = _halves_lines(trace, functions, {})
    if trace.second:
        other_forward, other_backward = _halves_lines(trace.second.trace, functions, {"variant": "2"})
        forward[:0] = _under(_condition(trace.second, functions), other_forward)
        backward[:0] = _under('dict.pop(saved, "variant", 1) == 2', other_backward)
    sizes = [f'[{", ".join(trace.sizes)}] = dict.pop(saved, "sizes")'] if trace.sizes else []
    return [
        _function(f"def forward(weights, batch{more}):", [*_reading_sizes(trace), "outputs, saved = {}, {}", *forward]),
        _function(f"def backward(weights, batch, saved, grad_outputs{more}):", [*sizes, "grads = {}", *backward]),
    ]


def _halves_lines(trace: Trace, functions: Functions, notes: dict[str, str]) -> tuple[list[str], list[str]]:
    """`notes` are further entries of `saved`."""
    driver = _Driver(trace, calls := functions.calls(trace))
    first, second = ([call for call in calls if call.segment.backward == is_late] for is_late in (False, True))
    forward, backward = driver.lines(first), []
    wanted = dict.fromkeys(value for call in second for value in call.segment.arguments)
    # No function owns these, so they stay apart from what rewrites know as handed from one function to another.
    if shared := ", ".join(driver.names[value] for value in wanted if value in driver.names):
        notes = notes | {"shared": f"[{shared}]"}
        backward.append(f'[{shared}] = dict.pop(saved, "shared")')
    if trace.sizes:
        notes = notes | {"sizes": f"[{', '.join(trace.sizes)}]"}
    entries = ", ".join(f'"{key}": {value}' for key, value in notes.items())
    forward.append(f"return outputs, saved | {{{entries}}}" if notes else "return outputs, saved")
    return forward, [*backward, *driver.lines(second), "return grads"]


def _reading_sizes(trace: Trace) -> list[str]:
    return [f"{name} = {expression}" for name, expression in trace.sizes.items()]


def _condition(variant: Variant, functions: Functions) -> str:
    (call,) = functions.calls(variant.condition, "model_branches")
    return f"{'' if variant.when else 'not '}{call.function}({', '.join(call.context)})"


def _under(condition: str, lines: list[str]) -> list[str]:
    return [f"if {condition}:  # the second variant", *(INDENT + line for line in lines)]


def _function(head: str, body: list[str]) -> str:
    return "\n".join(["@torch.no_grad()", head, *(INDENT + line for line in body)])


def print_prefixes(prefixes: list[str]) -> tuple[str, str]:
    """A `for` clause over these blocks, and the expression for one block's prefix inside it."""
    for number in re.finditer(r"(?<![^.])\d+(?=\.)", prefixes[0]):
        stem, first, rest = prefixes[0][: number.start()], int(number[0]), prefixes[0][number.end() :]
        for direction in (1, -1):
            indices = range(first, first + direction * len(prefixes), direction)
            if prefixes == [f"{stem}{index}{rest}" for index in indices] and re.fullmatch(r"[\w.]*", stem + rest):
                span = f"range({min(indices)}, {max(indices) + 1})".replace("(0, ", "(")
                return f"for i in {span if direction > 0 else f'reversed({span})'}", f'f"{stem}{{i}}{rest}"'
    return f"for layer in {prefixes}", "layer"


def units_of(segment: Segment, kind: str, owners: Mapping[str, str]) -> list[str]:
    """The units whose weights a segment reads, or whose gradients it writes. The root stays gathered."""
    return list(dict.fromkeys(filter(None, (owners.get(node.key) for node in segment.nodes if node.kind == kind))))


class _Driver:
    def __init__(self, trace: Trace, calls: list[FunctionCall]) -> None:
        self._trace = trace
        self.names = {trace.grad_loss: "grad_loss"}
        self._namer = Names(["grad_loss", *trace.sizes, *(call.function for call in calls)])
        self._readers = Counter([trace.loss, *(value for call in calls for value in call.segment.arguments)])
        self._packings = {unit: packing for packing in trace.packings for unit in packing.units}
        self._owners = {name: unit for unit, packing in self._packings.items() for name in packing.units[unit]}
        segments = [call.segment for call in calls]
        self._last_to_write = {unit: each for each in segments for unit in units_of(each, "grad", self._owners)}

    def lines(self, calls: list[FunctionCall]) -> list[str]:
        loops: list[_Loop] = []
        for call in calls:
            if not (loops and self._extend(loops[-1], call)):
                loops.append(_Loop([call]))
        return [line for loop in loops for line in self._print_loop(loop)]

    def _extend(self, loop: _Loop, call: FunctionCall) -> bool:
        before = loop.calls[-1]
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
        if not only_here or (len(loop.calls) > 1 and carried != loop.carried):
            return False
        loop.calls.append(call)
        loop.carried = carried
        return True

    def _print_loop(self, loop: _Loop) -> list[str]:
        first, last = loop.calls[0], loop.calls[-1]
        arguments = [self.names[value] for value in first.segment.arguments]
        for call in loop.calls:
            self._readers.subtract(call.segment.arguments)
        spent = [self.names[v] for v in first.segment.arguments if not self._readers[v] and v != self._trace.grad_loss]
        lines, results = [], dict[int, str]()
        for position, result in loop.carried.items():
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

        layer = "layer" if len(loop.calls) > 1 else f'"{first.segment.prefix}"'
        context = [layer if name == "layer" else name for name in first.context]
        targets = ", ".join(self.names[value] for value in last.segment.results)
        statement = f"{targets}{' = ' if targets else ''}{first.function}({', '.join([*context, *arguments])})"
        before, after = self._sharding(first, layer)
        body = [*before, statement, *after]
        if len(loop.calls) > 1:
            clause, prefix = print_prefixes([call.segment.prefix or "" for call in loop.calls])
            body = [f"layer = {prefix}", *body] if prefix != "layer" else body
            body = [f"{clause}:", *(INDENT + line for line in body)]
        return [*lines, *body, *([f"del {', '.join(spent)}"] if spent else [])]

    def _sharding(self, call: FunctionCall, layer: str) -> tuple[list[str], list[str]]:
        """The statements of fsdp and dp before and after a call."""
        segment = call.segment

        def statement(function: str, unit: str, arguments: str) -> str:
            spelt = f'"{unit}"'
            if segment.prefix and unit.startswith(segment.prefix):
                spelt = f'{layer} + "{unit.removeprefix(segment.prefix)}"'.removesuffix(' + ""')
            return f"{function}{self._packings[unit].suffix}({spelt}, {arguments})"

        read = [unit for unit in units_of(segment, "weight", self._owners) if self._packings[unit].gathers]
        done = [unit for unit in units_of(segment, "grad", self._owners) if self._last_to_write[unit] is segment]
        before = [statement("unshard", unit, "weights, shards, groups") for unit in read]
        after = [statement("reshard", unit, "weights") for unit in read]
        return before, after + [statement("reduce_grads", unit, "grads, groups") for unit in done]
