"""ATen's pointwise ops on a CPU, as C++.

Only ops that IEEE 754 pins down are here, with ATen's order of operations. Reductions and
transcendentals depend on the library's own code; see `routines`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy

from agent.compiler.expressions import Expression, Index
from agent.compiler.ops import Op, Variable
from agent.compiler.rearranging import rearrangement
from agent.compiler.trees import Rule, Tree
from flatstep.files.layout import Layout
from flatstep.files.size import Size

C_TYPES = {"float32": "float", "float64": "double", "bfloat16": "bf16"}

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
    dtypes = {each.dtype for each in operands}
    if op.kwargs or not (dtypes == {result.dtype} or (dtypes, result.dtype) == ({"float32", "bfloat16"}, "float32")):
        return None
    zero = "0.0" if result.dtype == "float64" else "0.0f"
    return rearrangement(op, result, layouts, zero) or _arithmetic(op, result)


def _rounded(formula: str, dtype: str) -> str:
    return f"float(bf16({formula}))" if dtype == "bfloat16" else formula


def _conversion(source: str, given: Layout, result: Layout) -> Rule:
    cast = _rounded("double({0})" if result.dtype == "float64" else "float({0})", result.dtype)
    formula = "{0}" if given.dtype == result.dtype else cast
    return lambda tree, index: tree.apply(formula, tree.element(source, index))


def _arithmetic(op: Op, result: Layout) -> Rule | None:
    formula, args = ARITHMETIC.get(op.name), op.args
    if op.name == "pow" and len(args) == 2 and op.source and isinstance(args[1], int | float):
        formula, args = _POWERS.get(args[1]), args[:1]  # type: ignore[arg-type]
    if formula is None or f"{{{len(args) - 1}}}" not in formula or f"{{{len(args)}}}" in formula:
        return None
    if result.dtype == "bfloat16" and formula.startswith(("rsqrt", "cube")):
        return None  # ATen rounds these once in its vector loop, and twice in the tail
    if not all(isinstance(arg, Variable) or (isinstance(arg, int | float) and abs(arg) < 1e38) for arg in args):
        return None
    rounded = _rounded(formula, result.dtype)

    def operand(tree: Tree, index: Index, arg: Any) -> Expression:
        if isinstance(arg, Variable):
            return tree.element(arg.name, index)
        text = repr(float(arg)) if result.dtype == "float64" else f"{numpy.float32(arg)!s}f"
        text = f"({text})" if text.startswith("-") else text
        if isinstance(arg, Size):
            text = f"{'double' if result.dtype == 'float64' else 'float'}({arg!r})"
        # ATen keeps a factor or a divisor as a float, and makes a bf16 of any other number.
        return tree.apply(text if op.name in ("mul", "div") else _rounded(text, result.dtype))

    return lambda tree, index: tree.apply(rounded, *(operand(tree, index, arg) for arg in args))
