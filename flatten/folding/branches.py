"""Give a symbolic trace the checks of the branches that it has skipped.

A library that sees fake tensors may not look at their values at all: transformers then never asks whether a mask
is all ones. Eager does ask, and takes another path with other bits, so the trace holds only while the answer stays.
"""

from flatten.ir.trace import Node, Trace


def with_skipped_branches(symbolic: Trace, concrete: Trace) -> tuple[Trace, list[str]]:
    """The trace with those checks at its start, and the lines of the ones that take more than the batch."""
    read_lines = {node.line for node in symbolic.nodes if node.op == "_local_scalar_dense"}
    wanted, unguarded = set[int](), list[str]()
    for number, check in enumerate(concrete.nodes):
        if check.is_branch and check.line not in read_lines:
            if needed := made_from_the_batch(concrete, number):
                wanted.update(needed)
            else:
                unguarded.append(check.line)
    trace = symbolic.model_copy(deep=True)
    numbers: dict[int | None, int] = {}
    start = next(
        number for number, node in enumerate(trace.nodes) if node.kind not in ("weight", "batch", "grad_output")
    )
    trace.nodes[start:start] = [moved(concrete.nodes[each], concrete, trace, numbers) for each in sorted(wanted)]
    return trace, list(dict.fromkeys(unguarded))


def made_from_the_batch(trace: Trace, number: int) -> list[int] | None:
    """The nodes that this one needs, and itself, in order. None if they cannot run ahead of all others."""
    makers = {output: each for each, node in enumerate(trace.nodes[:number]) for output in node.outputs}
    needed, pending = {number}, [number]
    while pending:
        new = {makers.get(value, -1) for value in trace.nodes[pending.pop()].inputs} - needed
        needed |= new
        pending += new - {-1}
    return sorted(needed) if -1 not in needed and all(_is_movable(trace.nodes[x], trace) for x in needed) else None


def _is_movable(node: Node, trace: Trace) -> bool:
    return node.kind != "weight" and not (node.kind == "constant" and trace.constants[int(node.key)].is_stored)


def moved(node: Node, source: Trace, trace: Trace, numbers: dict[int | None, int]) -> Node:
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
