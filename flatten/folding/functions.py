"""Print each segment as a function. Names follow from structure alone, so like layers print alike."""

import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flatten.folding.segments import Segment, cut_segments
from flatten.ir.listing import INDENT, Line, print_lines
from flatten.ir.names import Names
from flatten.ir.trace import Node, Trace

_CONTEXT = ("weights", "layer", "batch", "groups", "saved", "outputs", "grad_outputs", "grads")


@dataclass
class Call:
    """One call that `step` or a block makes of a printed function."""

    segment: Segment
    function: str
    context: list[str]
    """The leading arguments, which have the same names in the caller."""
    names: dict[int, str]
    """What the function calls its values."""


class Functions:
    """The distinct functions of a file. Its variants share those that print alike."""

    def __init__(self, variants: Iterable[tuple[Trace, list[Segment]]] = ()) -> None:
        """`variants` gives the segments of the traces that are not simply cut at the borders of their blocks."""
        self._variants = list(variants)
        self._names, self._by_text, self._lengths = Names(), dict[str, str](), dict[str, int]()
        self._calls: dict[Segment, Call] = {}

    def calls(self, trace: Trace, name: str | None = None) -> list[Call]:
        """The call that stands for each segment of the trace. Without `name`, functions are named by their region."""
        segments = next((its for variant, its in self._variants if variant is trace), None) or cut_segments(trace)
        return [self.call(trace, segment, name) for segment in segments]

    def call(self, trace: Trace, segment: Segment, name: str | None = None) -> Call:
        if segment not in self._calls:
            forward = self.call(trace, segment.forward) if segment.forward else None
            printer = _Printer(trace, segment, forward, {part: self.call(trace, part) for part in segment.parts})
            text = printer.text()
            if text not in self._by_text:
                stem, phase = (
                    segment.name or _region_name(trace, segment.region),
                    "backward" if segment.backward else "forward",
                )
                self._by_text[text] = self._names.new(name or f"{stem}_{phase}")
                self._lengths[self._by_text[text]] = len(text) - sum(map(text.count, string.digits))
            self._calls[segment] = Call(segment, self._by_text[text], printer.context, printer.names)
        return self._calls[segment]

    def length(self, function: str) -> int:
        """Of its text, without the digits."""
        return self._lengths[function]

    def texts(self) -> list[str]:
        return [f"def {name}{text}" for text, name in self._by_text.items()]


def stack_name(prefix: str) -> str:
    """`layers` for `model.layers.3.`."""
    return next((part for part in reversed(prefix.split(".")) if part and not part.isdigit()), "layers")


def _region_name(trace: Trace, region: int) -> str:
    if prefix := trace.regions[region]:
        return stack_name(prefix)
    if following := next(filter(None, trace.regions[region:]), None):
        return f"before_{stack_name(following)}"
    preceding = next(filter(None, reversed(trace.regions)), None)
    return f"after_{stack_name(preceding)}" if preceding else "model"


class _Printer:
    def __init__(self, trace: Trace, segment: Segment, forward: Call | None, parts: Mapping[Segment, Call]) -> None:
        self._trace, self._segment, self._parts = trace, segment, parts
        self._is_in_layer = segment.prefix is not None
        self._restored = segment.forward.saves if segment.forward else []
        # A saved value keeps its name, so that a reader can follow it from forward to backward.
        self.names: dict[int, str] = {value: forward.names[value] for value in self._restored if forward}
        self._namer = Names(
            [*self.names.values(), *trace.sizes, *segment.numbers, *(call.function for call in parts.values())]
        )
        self._uses: set[str] = set()
        self._views_of_inputs: set[int] = set()
        nodes = (each for each in segment.body if isinstance(each, Node))
        self._gradients = {node.inputs[0]: node.key for node in nodes if node.kind == "grad"}

    @property
    def context(self) -> list[str]:
        tables, numbers = (filter(self._uses.__contains__, names) for names in (_CONTEXT, self._segment.numbers))
        return [*tables, *self._trace.sizes, *numbers]

    def text(self) -> str:
        """Everything after the function's name."""
        segment, names = self._segment, self.names
        for value in segment.arguments:
            is_gradient = segment.backward and value not in segment.activations
            hint = "grad_loss" if value == self._trace.grad_loss else "grad" if is_gradient else "x"
            names[value] = self._namer.new(hint)
        lines = []
        if restored := [names[value] for value in self._restored]:
            lines.append(Line(f"[{', '.join(restored)}] = saved.pop({self._saved_key()})", writes=restored))
        lines += filter(
            None, (self._line(each) if isinstance(each, Node) else self._call(each) for each in segment.body)
        )
        if saved := [names[value] for value in segment.saves]:
            lines.append(Line(f"saved[{self._saved_key()}] = [{', '.join(saved)}]", reads=saved))
        if results := [names[value] for value in segment.results]:
            lines.append(Line(f"return {', '.join(results)}", reads=results))
        # The caller holds the arguments and the weights, and the return frees what the last lines read.
        held = {*segment.arguments, *segment.saves, *self._views_of_inputs}
        body = print_lines(lines, released={name for value, name in names.items() if value not in held})
        arguments = [names[value] for value in segment.arguments]
        if arguments:
            layouts = (f"{names[value]}: {self._trace.values[value].layout}" for value in segment.arguments)
            body.insert(0, f"{INDENT}# {'; '.join(layouts)}")
        return "\n".join([f"({', '.join([*self.context, *arguments])}):", *body])

    def _call(self, part: Segment) -> Line:
        call, values = self._parts[part], self._trace.values
        self._uses.update(name for name in call.context if name != "layer" or self._is_in_layer)
        inner = self._relative(part.prefix or "")
        layer = self._key(part.prefix or "") if inner or not self._is_in_layer else "layer"
        context = [layer if name == "layer" else name for name in call.context]
        reads = [self.names[value] for value in part.arguments]
        for value in part.results:
            self.names[value] = self._namer.new("loss" if value == self._trace.loss else values[value].hint)
        writes = [self.names[value] for value in part.results]
        code = f"{', '.join(writes)}{' = ' if writes else ''}{call.function}({', '.join([*context, *reads])})"
        return Line(code, reads, writes, ", ".join(values[value].layout for value in part.results))

    def _line(self, node: Node) -> Line | None:
        reads = [self.names[value] for value in node.inputs]
        if node.kind == "grad":
            self._uses.add("grads")
            return Line(f"grads[{self._key(node.key)}] = {reads[0]}", reads)
        if node.kind == "output":
            self._uses.add("outputs")
            return Line(f"outputs[{_quote(node.key)}] = {reads[0]}", reads)
        outputs = [output for output in node.outputs if output is not None]
        if node.kind == "constant":
            self.names[outputs[0]] = f"CONSTANT_{node.key}"
            self._views_of_inputs.add(outputs[0])
            return None
        if node.kind == "weight":
            self._uses.add("weights")
            expression = f"weights[{self._key(node.key)}]"
        elif node.kind in ("batch", "grad_output"):
            self._uses.add(table := "batch" if node.kind == "batch" else "grad_outputs")
            expression = f"{table}[{_quote(node.key)}]"
        else:
            expression = node.template.format(v=reads, c=node.literals)
            self._uses.update(
                ["groups"] if node.axis else [], filter(self._segment.numbers.__contains__, node.literals)
            )
        of_input = node.kind != "op" and all(value in self._views_of_inputs for value in node.inputs)
        for value in outputs:
            self.names[value] = self._namer.new(self._hint(node, value, of_input))
        self._views_of_inputs.update(outputs if of_input else [])
        if not outputs:
            return Line(expression, reads)
        targets = ", ".join("_" if output is None else self.names[output] for output in node.outputs)
        targets += "," if node.unpacks and len(node.outputs) == 1 else ""
        layouts = ", ".join(self._trace.values[value].layout for value in outputs)
        return Line(f"{targets} = {expression}", reads, [self.names[value] for value in outputs], layouts)

    def _hint(self, node: Node, value: int, of_input: bool) -> str:
        hint = self._trace.values[value].hint
        if value == self._trace.loss:
            return "loss" if self._trace.grad_loss is not None else "is_so"  # the other is a variant's condition
        if value in self._gradients:
            return f"grad_{self._relative(self._gradients[value])}"
        if node.kind == "weight":
            return self._relative(hint)
        if node.kind == "view" and of_input:
            return f"{self.names[node.inputs[0]].lower()}_{hint}"
        return hint

    def _relative(self, name: str) -> str:
        return name.removeprefix(self._segment.prefix or "")

    def _key(self, name: str) -> str:
        if not (self._is_in_layer and name.startswith(self._segment.prefix or "")):
            return _quote(name)
        self._uses.add("layer")
        return f"layer + {_quote(self._relative(name))}"

    def _saved_key(self) -> str:
        self._uses.add("saved")
        if self._is_in_layer:
            self._uses.add("layer")
            return f"layer + {_quote(':' + self._segment.label)}" if self._segment.label else "layer"
        region = self._segment.region
        name = _region_name(self._trace, region)
        return _quote(name if region in (0, len(self._trace.regions) - 1) else f"{name}_{region}")


def _quote(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'
