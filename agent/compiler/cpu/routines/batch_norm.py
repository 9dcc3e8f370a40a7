"""The routines of batch norm in training. A routine writes to no input, so it stands for the op's functional form."""

import math
from dataclasses import replace
from typing import Any

import numpy

from agent.compiler.cpu.routines.value import Operand
from agent.compiler.ops import Variable
from agent.compiler.program import Function, Statement
from flatten.ir.names import Names

FUNCTIONAL = "_native_batch_norm_legit_functional"


def separate_statistics(function: Function, names: Names) -> None:
    """Have each batch norm return its new running statistics, and store them at the end of the function."""
    users = function.users()
    for statement in list(function.statements):
        op = function.op(statement)
        if not (op and op.name == "native_batch_norm" and (given := op.by_name()) and given["training"] is True):
            continue
        buffers = [x.name for x in (given["running_mean"], given["running_var"]) if isinstance(x, Variable)]
        if [(users[name], function.layouts[name].dtype) for name in buffers] != [([statement], "float32")] * 2:
            continue
        new = {names.new(f"new_{name}"): name for name in buffers}
        statement.set_code(f"{', '.join([statement.left_side, *new])} = {replace(op, name=FUNCTIONAL).code()}")
        for name, buffer in new.items():
            function.layouts[name] = function.layouts[buffer]
            end = len(function.statements) - function.statements[-1].returns
            function.statements.insert(end, Statement(f"{buffer}.copy_({name})"))


def _addresses(x: Operand, tensors: list[Operand | None]) -> str | None:
    """With the numbers of images, channels and pixels."""
    if not all(each.is_contiguous for each in tensors if each):
        return None
    return ", ".join(map(str, [*(each or "nullptr" for each in tensors), *x.shape[:2], math.prod(x.shape[2:])]))


def forward(given: dict[str, Any], *results: Operand) -> list[str]:
    x, *others = (given[key] for key in ("input", "weight", "bias", "running_mean", "running_var"))
    if not (given["training"] is True and len(x.shape) > 2 and (tensors := _addresses(x, [x, *others, *results]))):
        return []
    numbers = f"{numpy.float32(given['momentum'])!s}f, {float(given['eps'])}"
    return [f"batch_norm({{{tensors}, {numbers}, {fuses}}});" for fuses in ("true", "false")]


def backward(given: dict[str, Any], *results: Operand | None) -> list[str]:
    x, inputs = given["input"], [given[key] for key in ("grad_out", "input", "weight", "save_mean", "save_invstd")]
    if not (given["train"] is True and len(x.shape) > 2 and (tensors := _addresses(x, [*inputs, *results]))):
        return []
    return [f"batch_norm_backward({tensors}, {fuses});" for fuses in ("true", "false")]
