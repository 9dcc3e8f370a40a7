"""Make one trace with named sizes of several that were made at different sizes."""

import ast
from collections.abc import Sequence
from typing import Any

from flatstep.errors import FlatstepError
from flatstep.files.fitting import Fitter
from flatstep.files.size import Size
from flatten.ir.trace import Node, Trace, Value


class Unsized(FlatstepError):
    """The step changes with a size in a way that one file cannot follow."""


def first_difference(ours: Trace, theirs: Trace) -> str | None:
    """The line of the model at which the two differ in more than their literals."""
    for first, second in zip(ours.nodes, theirs.nodes, strict=False):
        is_other_constant = first.kind == second.kind == "constant" and (
            ours.constants[int(first.key)] != theirs.constants[int(second.key)]
        )
        if is_other_constant or _structure(first) != _structure(second):
            return (first if first.op else second).line or "The model"
    return None if len(ours.nodes) == len(theirs.nodes) else "The model"


def with_named_sizes(traces: Sequence[Trace], fitter: Fitter) -> Trace:
    """`traces` has one for each of the fitter's samples, and they differ only in their literals."""
    trace = traces[0].model_copy(update={"nodes": list(traces[0].nodes), "values": list(traces[0].values)})
    # The outputs' gradients come last, so that each size is met right after the one that it was made from.
    for at, node in sorted(enumerate(trace.nodes), key=lambda each: each[1].kind == "grad_output"):
        for number in (number for number in node.outputs if number is not None):
            layout = _layout([each.values[number] for each in traces], fitter)
            trace.values[number] = trace.values[number].model_copy(update={"layout": layout})
        texts = zip(*(each.nodes[at].literals for each in traces), strict=True)
        trace.nodes[at] = node.model_copy(update={"literals": [_literal(each, fitter, node) for each in texts]})
    return trace


def _structure(node: Node) -> tuple[object, ...]:
    return node.kind, node.key, node.template, node.inputs, node.outputs, node.region


def _layout(values: Sequence[Value], fitter: Fitter) -> str:
    exact = [value.exact for value in values if value.exact]
    if len({value.layout for value in values}) == 1:
        return values[0].layout
    layout = fitter.layout(exact, may_derive=True) if len(exact) == len(values) else None
    return str(layout) if layout else f"{values[0].layout.partition('[')[0]}[?]"


def _literal(texts: Sequence[str], fitter: Fitter, node: Node) -> str:
    if len(set(texts)) == 1:
        return texts[0]
    try:
        return formula_for([ast.literal_eval(text) for text in texts], fitter)
    except ValueError:
        raise Unsized(
            f"{node.line} passes {node.op} a value that no simple formula of the sizes gives: {', '.join(texts)}."
        ) from None


def formula_for(values: Sequence[Any], fitter: Fitter) -> str:
    """Python that gives each sample's value from its sizes. Raises `ValueError`."""
    kinds = set(map(type, values))
    if kinds == {list}:
        return f"[{', '.join(formula_for(items, fitter) for items in zip(*values, strict=True))}]"
    if len(set(values)) == 1:
        return repr(values[0])
    if kinds == {int} and (size := fitter.fit(values, may_derive=True)):
        return repr(size)
    for power, text in _POWERS.items() if kinds == {float} and all(values) else ():
        whole = [round(abs(value) ** (1 / power)) for value in values]
        size = fitter.fit(whole) if all(whole) else None
        if isinstance(size, Size) and [eval(text.format(each)) for each in whole] == list(values):
            return text.format(repr(size))
    raise ValueError


_POWERS = {1: "float({})", -1: "1 / ({})", 0.5: "({}) ** 0.5", -0.5: "({}) ** -0.5"}
