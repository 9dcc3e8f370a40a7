"""Join the traces of two paths through a model's Python, which part at a branch on the batch."""

from flatten.folding.branches import made_from_the_batch, moved
from flatten.ir.trace import Node, Trace, Variant


def tensors_that_decide(trace: Trace) -> list[str]:
    """Those of the batch on which a branch depends."""
    branches = (number for number, node in enumerate(trace.nodes) if _is_plain_branch(node))
    nodes = (trace.nodes[each] for number in branches for each in made_from_the_batch(trace, number) or ())
    return list(dict.fromkeys(node.key for node in nodes if node.kind == "batch"))


def with_second(first: Trace, second: Trace) -> Trace | None:
    """None unless the two part at such a branch."""
    pairs = enumerate(zip(first.nodes, second.nodes, strict=False))
    number, node = next(((n, ours) for n, (ours, theirs) in pairs if ours.template != theirs.template), (0, None))
    needed = made_from_the_batch(first, number) if node and _is_plain_branch(node) else None
    if not (node and needed and second.nodes[number].is_branch):
        return None
    constants = [*first.constants, *(each for each in second.constants if each not in first.constants)]
    nodes = [
        each.model_copy(update={"key": str(constants.index(second.constants[int(each.key)]))})
        if each.kind == "constant"
        else each
        for each in second.nodes
    ]
    condition, numbers = Trace(values=[], nodes=[], regions=[None], constants=[]), dict[int | None, int]()
    for each in (first.nodes[each] for each in needed[:-1]):
        condition.nodes.append(moved(each, first, condition, numbers).model_copy(update={"key": each.key}))
    condition.loss, condition.sizes, condition.constants = numbers[node.inputs[0]], first.sizes, constants
    other = second.model_copy(update={"nodes": nodes, "constants": constants, "sizes": first.sizes})
    variant = Variant(condition=condition, when=not node.outcome, trace=other)
    return first.model_copy(update={"constants": constants, "second": variant})


def _is_plain_branch(node: Node) -> bool:
    return node.is_branch and node.op == "_local_scalar_dense"
