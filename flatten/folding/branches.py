"""Give a symbolic trace the checks of the branches that it has skipped.

A library that sees fake tensors may not look at their values at all: transformers then never asks whether a mask
is all ones. Eager does ask, and takes another path with other bits, so the trace holds only while the answer stays.
"""

from flatten.ir.trace import Node, Trace


def with_skipped_branches(symbolic: Trace, concrete: Trace) -> tuple[Trace, list[str]]:
    """The trace with those checks at its start, and the lines of the ones that take more than the batch."""
    read_lines = {node.line for node in symbolic.nodes if node.op == "_local_scalar_dense"}
    makers = {output: number for number, node in enumerate(concrete.nodes) for output in node.outputs}
    wanted, unguarded = set[int](), list[str]()
    for number, check in enumerate(concrete.nodes):
        if check.is_branch and check.line not in read_lines:
            needed, pending = {number}, [number]
            while pending:
                new = {makers.get(value, -1) for value in concrete.nodes[pending.pop()].inputs} - needed
                needed |= new
                pending += new - {-1}
            if -1 not in needed and all(_is_movable(concrete.nodes[each], concrete) for each in needed):
                wanted |= needed
            else:
                unguarded.append(check.line)
    trace = symbolic.model_copy(deep=True)
    numbers: dict[int | None, int] = {}
    start = next(
        number for number, node in enumerate(trace.nodes) if node.kind not in ("weight", "batch", "grad_output")
    )
    trace.nodes[start:start] = [_moved(concrete.nodes[each], concrete, trace, numbers) for each in sorted(wanted)]
    return trace, list(dict.fromkeys(unguarded))


def _is_movable(node: Node, trace: Trace) -> bool:
    return node.kind != "weight" and not (node.kind == "constant" and trace.constants[int(node.key)].is_stored)


def _moved(node: Node, source: Trace, trace: Trace, numbers: dict[int | None, int]) -> Node:
    """A copy of `node` for `trace`, which gets its values. `numbers` has their numbers there."""
    for output in node.outputs:
        if output is not None:
            numbers[output], value = len(trace.values), source.values[output]
            trace.values.append(value.model_copy(update={"base": numbers.get(value.base)}))
    key = node.key
    if node.kind == "constant":
        key = str(len(trace.constants))
        trace.constants.append(source.constants[int(node.key)])
    inputs, outputs = ([numbers.get(value) for value in values] for values in (node.inputs, node.outputs))
    return node.model_copy(update={"key": key, "inputs": inputs, "outputs": outputs, "region": 0, "backward": False})
