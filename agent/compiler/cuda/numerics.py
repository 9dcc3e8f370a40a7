"""ATen's pointwise ops on CUDA, as read from the sm_90 machine code of torch 2.11.

All arithmetic is in float32, and each op rounds its result to the tensor's dtype. ATen is built with contraction on,
and kernels here with it off, so each of its FMAs is written out. The functions are in the kit's `activations.h`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy

from agent.compiler.expressions import Expression, Index
from agent.compiler.ops import Invariant, Op, Variable
from agent.compiler.rearranging import rearrangement
from agent.compiler.trees import Rule, Tree
from flatstep.files.layout import Layout
from flatstep.files.size import Size

FLOATS = ("float32", "bfloat16", "float16")
C_TYPES = {"float32": "float", "bfloat16": "bf16", "float16": "f16", "bool": "bool", "int64": "i64"}

# Operands go by their names in the op's schema. {round} stands where ATen rounds between its own steps.
FORMULAS = {
    "add": "({self} + {other})",
    "sub": "({self} - {other})",
    "rsub": "({other} - {self})",
    "mul": "({self} * {other})",
    "div": "({self} / {other})",
    "neg": "(-{self})",
    "abs": "fabsf({self})",
    "reciprocal": "(1 / {self})",
    "sqrt": "sqrtf({self})",
    "rsqrt": "rsqrtf({self})",
    "exp": "expf({self})",
    "log": "logf({self})",
    "sin": "sinf({self})",
    "cos": "cosf({self})",
    "erf": "erff({self})",
    "tanh": "tanhf({self})",
    "sigmoid": "sigmoid({self})",
    "relu": "relu({self})",
    "silu": "silu({self})",
    "gelu": "gelu({self})",
    "where": "({condition} ? {self} : {other})",
    "masked_fill": "({mask} ? {value} : {self})",
    "threshold_backward": "({self} <= {threshold} ? 0 : {grad_output})",
    "tanh_backward": "({grad_output} * {round}(1 - {round}(square({output}))))",
    "sigmoid_backward": "({round}({grad_output} * {round}(1 - {output})) * {output})",
    "silu_backward": "silu_backward({grad_output}, {self})",
    "gelu_backward": "gelu_backward({grad_output}, {self})",
    "native_dropout_backward": "({mask} * {grad_output} * {scale})",
    "clone": "{self}",
    "_to_copy": "{self}",
}
_IN_FLOAT32 = {"tanh_backward": "({grad_output} * fmaf(-{output}, {output}, 1))"}
_WITH_TANH = {"gelu": "gelu_tanh({self})", "gelu_backward": "gelu_tanh_backward({grad_output}, {self})"}
POWERS = {
    1: "{self}",
    2: "square({self})",
    3: "({round}(square({self})) * {self})",
    0.5: FORMULAS["sqrt"],
    -0.5: FORMULAS["rsqrt"],
    -1: FORMULAS["reciprocal"],
}
_EXACT = ("neg", "abs", "relu", "where", "masked_fill", "threshold_backward", "clone", "_to_copy")
_ROUND_THEIR_NUMBERS = ("masked_fill", "threshold_backward")  # the others keep a Python number as a float32
_ROUNDINGS = {"bfloat16": "round_bf16", "float16": "round_f16"}


def rounded(tree: Tree, value: Expression, dtype: str) -> Expression:
    return tree.apply(f"{_ROUNDINGS[dtype]}({{0}})", value) if dtype in _ROUNDINGS else value


def number(value: float | numpy.floating[Any]) -> str:
    if isinstance(value, Size):
        return f"float({value!r})"
    with numpy.errstate(over="ignore"):
        single = numpy.float32(value)
    text = f"{single!s}f".replace("inff", "INF")
    return f"({text})" if text.startswith("-") else text


def rule_for(op: Op, result: Layout, layouts: Mapping[str, Layout]) -> Rule | None:
    """None if the op, or this use of it, is not in the table."""
    given = op.by_name() if op.name in FORMULAS or op.name == "pow" else None
    if result.dtype not in FLOATS:
        return None
    if not given:
        return rearrangement(op, result, layouts, "0.0f")
    given = {key: _as_number(value) for key, value in given.items()}
    formula = _formula(op.name, given, result.dtype)
    operands = {key: value for key, value in given.items() if f"{{{key}}}" in (formula or "")}
    if not formula or not all(_is_operand(each, layouts) for each in operands.values()):
        return None
    blanks = {key: f"{{{place}}}" for place, key in enumerate(operands)}
    formula = formula.format(round=_ROUNDINGS.get(result.dtype, ""), **blanks)

    def operand(tree: Tree, index: Index, value: Any) -> Expression:
        if not isinstance(value, Variable):
            return rounded(tree, tree.apply(number(value)), result.dtype if op.name in _ROUND_THEIR_NUMBERS else "")
        # Only a cast's operand, or a tensor of no dimensions, can be wider than the result.
        is_wider = layouts[value.name].dtype not in (result.dtype, "bool")
        return rounded(tree, tree.element(value.name, index), result.dtype if is_wider else "")

    def rule(tree: Tree, index: Index) -> Expression:
        value = tree.apply(formula, *(operand(tree, index, each) for each in operands.values()))
        return value if op.name in _EXACT else rounded(tree, value, result.dtype)

    return rule


def _formula(name: str, given: dict[str, Any], dtype: str) -> str | None:
    other, alpha = given.get("other"), given.get("alpha", 1)
    if name == "pow":
        return POWERS.get(given["exponent"]) if isinstance(given["exponent"], int | float) else None
    if given.get("rounding_mode") is not None:
        return None
    if alpha != 1:
        if not (isinstance(alpha, int | float) and isinstance(other, Variable) and name in ("add", "sub")):
            return None
        return f"fmaf({{other}}, {number(alpha if name == 'add' else -alpha)}, {{self}})"
    if name == "div" and isinstance(other, Size):
        return f"({{self}} * float(1.0 / ({other!r})))"
    if name == "div" and isinstance(other, int | float):  # the reciprocal is taken in double
        return f"({{self}} * {number(1 / other)})" if other and not math.isnan(other) else None
    if given.get("approximate") == "tanh":
        return _WITH_TANH[name]
    return _IN_FLOAT32[name] if dtype == "float32" and name in _IN_FLOAT32 else FORMULAS[name]


def _as_number(value: Any) -> Any:
    """A rank file spells the infinities as calls."""
    infinities = {Invariant("float('inf')"): math.inf, Invariant("float('-inf')"): -math.inf}
    return infinities.get(value, value) if isinstance(value, Invariant) else value


def _is_operand(value: Any, layouts: Mapping[str, Layout]) -> bool:
    if isinstance(value, Variable):
        return layouts[value.name].dtype in (*FLOATS, "bool")
    return isinstance(value, int | float) and not math.isnan(value)
