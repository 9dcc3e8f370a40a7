"""Print each segment as a function. Names follow from structure alone, so like layers print alike."""

from dataclasses import dataclass

from flatten.folding.segments import Segment, around_number, cut_segments
from flatten.ir.listing import INDENT, Line, print_lines
from flatten.ir.names import Names
from flatten.ir.trace import Node, Trace

_CONTEXT = ("weights", "layer", "batch", "groups", "saved", "outputs", "grad_outputs", "grads")


@dataclass
class FunctionCall:
    """One call that `step` makes of a printed function."""

    segment: Segment
    function: str
    context: list[str]
    """The leading arguments, which have the same names in `step`."""
    result_names: list[str]


class Functions:
    """The distinct functions of a file. Its variants share those that print alike."""

    def __init__(self) -> None:
        self._names, self._by_text = Names(), dict[str, str]()

    def calls(self, trace: Trace, name: str | None = None) -> list[FunctionCall]:
        """The call that stands for each segment of the trace. Without `name`, functions are named by their region."""
        printers: dict[Segment, _Printer] = {}
        calls = []
        for segment in cut_segments(trace):
            printer = _Printer(trace, segment, printers[segment.forward] if segment.forward else None)
            printers[segment] = printer
            text = printer.text()
            if text not in self._by_text:
                phase = "backward" if segment.backward else "forward"
                self._by_text[text] = self._names.new(name or f"{_region_name(trace, segment.region)}_{phase}")
            calls.append(
                FunctionCall(segment, self._by_text[text], printer.context, [printer.names[v] for v in segment.results])
            )
        return calls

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
    def __init__(self, trace: Trace, segment: Segment, forward: "_Printer | None") -> None:
        self._trace, self._segment = trace, segment
        self._restored = segment.forward.saves if segment.forward else []
        # A saved value keeps its name, so that a reader can follow it from forward to backward.
        self.names: dict[int, str] = {value: forward.names[value] for value in self._restored if forward}
        self._namer = Names([*self.names.values(), *trace.sizes])
        self._uses: set[str] = set()
        self._views_of_inputs: set[int] = set()
        self._gradients = {node.inputs[0]: node.key for node in segment.nodes if node.kind == "grad"}

    @property
    def context(self) -> list[str]:
        return [*(name for name in _CONTEXT if name in self._uses), *self._trace.sizes]

    def text(self) -> str:
        """Everything after the function's name."""
        segment, names = self._segment, self.names
        for value in segment.arguments:
            hint = "grad_loss" if value == self._trace.grad_loss else "grad" if segment.backward else "x"
            names[value] = self._namer.new(hint)
        lines = []
        if restored := [names[value] for value in self._restored]:
            lines.append(Line(f"[{', '.join(restored)}] = saved.pop({self._saved_key()})", writes=restored))
        lines += filter(None, map(self._line, segment.nodes))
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

    def _line(self, node: Node) -> Line | None:
        reads = [self.names[value] for value in node.inputs]
        if node.kind == "grad":
            self._uses.add("grads")
            return Line(f"grads[{self._key(node.key)}] = {reads[0]}", reads)
        if node.kind == "output":
            self._uses.add("outputs")
            return Line(f"outputs[{self._output_key(node.key)}] = {reads[0]}", reads)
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
            self._uses.update(["groups"] if node.axis else [])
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
        if not (self._segment.prefix and name.startswith(self._segment.prefix or "")):
            return _quote(name)
        self._uses.add("layer")
        return f"layer + {_quote(self._relative(name))}"

    def _output_key(self, name: str) -> str:
        if not (texts := around_number(name, self._segment.prefix)):
            return _quote(name)
        self._uses.add("layer")
        return f'{_quote(texts[0])} + layer.split(".")[-2] + {_quote(texts[1])}'.removesuffix(' + ""')

    def _saved_key(self) -> str:
        self._uses.add("saved")
        if self._segment.prefix:
            self._uses.add("layer")
            return "layer"
        region = self._segment.region
        name = _region_name(self._trace, region)
        return _quote(name if region in (0, len(self._trace.regions) - 1) else f"{name}_{region}")


def _quote(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'
