"""The rules of the ops that only move elements, which are the same on every device."""

import math
from collections.abc import Mapping
from functools import partial

from agent.compiler.expressions import Expression, Index
from agent.compiler.ops import Op, Variable
from agent.compiler.trees import Rule, Tree
from flatstep.files.layout import Layout


def rearrangement(op: Op, result: Layout, layouts: Mapping[str, Layout], zero: str) -> Rule | None:
    """For `cat` and for the backward of a slice. `zero` is how the back end spells that number."""
    given = op.by_name() if op.name in ("cat", "slice_backward") else None
    if not (given and result.shape and isinstance(given["dim"], int)):
        return None
    dim = given["dim"] % len(result.shape)
    tensors = given["tensors"] if op.name == "cat" else [given["grad_output"]]
    if not all(isinstance(each, Variable) and layouts[each.name].dtype == result.dtype for each in tensors):
        return None
    if not all(math.prod(layouts[each.name].shape) for each in tensors):
        return None
    parts: list[tuple[str | None, int]] = [(each.name, layouts[each.name].shape[dim]) for each in tensors]
    if op.name == "slice_backward":
        if given["step"] != 1 or not isinstance(given["start"], int):
            return None
        start = given["start"] if given["start"] >= 0 else max(result.shape[dim] + given["start"], 0)
        parts = [(None, start), *parts, (None, 0)]

    def element(tree: Tree, index: Index, number: int = 0, start: int = 0) -> Expression:
        name, size = parts[number]

        def own() -> Expression:
            moved = (*index[:dim], index[dim].shifted(-start), *index[dim + 1 :])
            return tree.element(name, moved) if name else tree.apply(zero)

        later = partial(element, tree, index, number + 1, start + size)
        return own() if number + 1 == len(parts) else tree.choose(index[dim], start + size, own, later)

    return element
