"""How one element of an op's result follows from elements of its arguments, as C++.

Only ops that IEEE 754 pins down are here, with ATen's order of operations. Reductions and
transcendentals depend on the library's own code; see `recipes`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy

from agent.compiler.ops import Op, Variable
from flatten.manifest import Layout

C_TYPES = {"float32": "float", "float64": "double", "bfloat16": "bf16"}


class Position(NamedTuple):
    """A place along one dimension: a loop's counter plus an offset, or the offset alone."""

    loop: int | None
    offset: int = 0

    def shifted(self, by: int) -> "Position":
        return Position(self.loop, self.offset + by)


Index = tuple[Position, ...]


class Reader(Protocol):
    def element(self, name: str, index: Index) -> str:
        """The C++ for one element of a value."""

    def is_below(self, position: Position, border: int) -> bool:
        """Which side of `border` the position is on. The loop is split there if need be."""


Rule = Callable[[Reader, Index], str]

VIEWS = ("slice", "t", "transpose", "permute", "unsqueeze", "expand")

ARITHMETIC = {
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "rsub": "({1} - {0})",
    "mul": "({0} * {1})",
    "div": "({0} / {1})",
    "neg": "(-{0})",
    "reciprocal": "(1 / {0})",
    "rsqrt": "rsqrt({0})",
    "threshold_backward": "({1} <= {2} ? 0 : {0})",
}
_POWERS = {1: "{0}", 2: "square({0})", 3: "cube({0})"}


def rule_for(op: Op, result: Layout, layouts: Mapping[str, Layout]) -> Rule | None:
    """None if the op, or this use of it, is not one that a kernel can match."""
    flat = [item for arg in op.args for item in (arg if isinstance(arg, list) else [arg])]
    operands = [layouts[item.name] for item in flat if isinstance(item, Variable)]
    if not all(each.dtype in C_TYPES and math.prod(each.shape) for each in (result, *operands)):
        return None
    if not operands or not all(isinstance(item, Variable | int | float | None) for item in flat):
        return None
    if op.name in ("clone", "_to_copy") and op.source and len(op.args) == 1:
        return _conversion(op.source, operands[0], result)
    if op.kwargs or any(each.dtype != result.dtype for each in operands):
        return None
    if op.name == "cat":
        return _cat(op, len(result.shape), layouts)
    if op.source and (op.name in VIEWS or op.name == "slice_backward"):
        return _rearrangement(op, op.source, operands[0].shape, result)
    return _arithmetic(op, result, layouts)


def _broadcast(index: Index, shape: tuple[int, ...]) -> Index:
    aligned = index[len(index) - len(shape) :]
    return tuple(position if size > 1 else Position(None) for position, size in zip(aligned, shape, strict=True))


def _rounded(expression: str, dtype: str) -> str:
    return f"float(bf16({expression}))" if dtype == "bfloat16" else expression


def _conversion(source: str, given: Layout, result: Layout) -> Rule:
    def rule(reader: Reader, index: Index) -> str:
        element = reader.element(source, index)
        if given.dtype == result.dtype:
            return element
        return _rounded(f"{'double' if result.dtype == 'float64' else 'float'}({element})", result.dtype)

    return rule


def _arithmetic(op: Op, result: Layout, layouts: Mapping[str, Layout]) -> Rule | None:
    formula, args = ARITHMETIC.get(op.name), op.args
    if op.name == "pow" and len(args) == 2 and op.source and isinstance(args[1], int | float):
        formula, args = _POWERS.get(args[1]), args[:1]  # type: ignore[arg-type]
    if formula is None or f"{{{len(args) - 1}}}" not in formula or f"{{{len(args)}}}" in formula:
        return None
    if result.dtype == "bfloat16" and formula.startswith(("rsqrt", "cube")):
        return None  # ATen rounds these once in its vector loop, and twice in the tail
    if not all(isinstance(arg, Variable) or (isinstance(arg, int | float) and abs(arg) < 1e38) for arg in args):
        return None

    def operand(reader: Reader, index: Index, arg: Any) -> str:
        if isinstance(arg, Variable):
            return reader.element(arg.name, _broadcast(index, layouts[arg.name].shape))
        text = repr(float(arg)) if result.dtype == "float64" else f"{numpy.float32(arg)!s}f"
        text = f"({text})" if text.startswith("-") else text
        # ATen keeps a factor or a divisor as a float, and makes a bf16 of any other number.
        return text if op.name in ("mul", "div") else _rounded(text, result.dtype)

    return lambda reader, index: _rounded(formula.format(*(operand(reader, index, a) for a in args)), result.dtype)


def _cat(op: Op, rank: int, layouts: Mapping[str, Layout]) -> Rule | None:
    parts, dim = (*op.args, 0)[:2]
    if not (isinstance(parts, list) and all(isinstance(part, Variable) for part in parts)):
        return None
    dim %= rank

    def rule(reader: Reader, index: Index) -> str:
        start = 0
        for part in parts:
            size = layouts[part.name].shape[dim]
            if reader.is_below(index[dim], start + size):
                break
            start += size
        return reader.element(part.name, _replaced(index, dim, index[dim].shifted(-start)))

    return rule


def _rearrangement(op: Op, source: str, shape: tuple[int, ...], result: Layout) -> Rule | None:
    rank, args = len(result.shape), op.args[1:]
    if op.name == "expand":
        return lambda reader, index: reader.element(source, _broadcast(index, shape))
    if op.name == "unsqueeze":
        dim = args[0] % rank
        return lambda reader, index: reader.element(source, index[:dim] + index[dim + 1 :])
    if rank == 0:
        return None
    if op.name in ("slice", "slice_backward"):
        args = args[op.name == "slice_backward" :]
        dim, start, _, step = args + [0, None, None, 1][len(args) :]
        dim %= rank
        start = slice(start, None).indices(max(shape[dim], result.shape[dim]))[0]
        if step != 1:
            return None
        if op.name == "slice":
            return lambda reader, index: reader.element(source, _replaced(index, dim, index[dim].shifted(start)))

        def padded(reader: Reader, index: Index) -> str:
            if reader.is_below(index[dim], start) or not reader.is_below(index[dim], start + shape[dim]):
                return "0.0" if result.dtype == "float64" else "0.0f"
            return reader.element(source, _replaced(index, dim, index[dim].shifted(-start)))

        return padded
    order = list(range(rank))
    if op.name == "permute":
        order = [dim % rank for dim in (args[0] if isinstance(args[0], list) else args)]
    else:
        a, b = args or (0, -1)
        order[a], order[b] = order[b], order[a]
    return lambda reader, index: reader.element(source, tuple(index[order.index(dim)] for dim in range(rank)))


def _replaced(index: Index, dim: int, position: Position) -> Index:
    return (*index[:dim], position, *index[dim + 1 :])
