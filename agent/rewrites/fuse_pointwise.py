"""Fuse chains of pointwise ops, with the views, cats and paddings among them, into C++ loops.

Each kernel is built and compared with the statements that it replaces, and is dropped if a bit differs.
"""

import math

from agent.compiler.cpu.backend import Cpu
from agent.compiler.cpu.dropout import separate_draws
from agent.compiler.cpu.numerics import ARITHMETIC
from agent.compiler.fusion import fuse
from agent.compiler.kernels import Kernels
from agent.compiler.program import Function, Program, Statement


def rewrite(program: Program) -> str:
    kernels = Kernels(program, "cpu")
    for function in program.functions:
        _split_means(function, program)
        separate_draws(function)
    return program.render() if fuse(program, Cpu(), kernels) else program.source


def _split_means(function: Function, program: Program) -> None:
    """On a CPU a mean is ATen's sum and then a division, and that can join the kernel that reads the mean."""
    users = function.users()
    for statement in list(function.statements):
        op, name = function.op(statement), statement.target
        if (
            not (op and op.name == "mean" and op.source and name in function.layouts)
            or op.kwargs
            or "Constant" in repr(op)
        ):
            continue
        layout = function.layouts[name]
        readers = [function.op(user) for user in users[name]]
        if layout.dtype == "bfloat16" or not any(each and each.name.strip("_") in ARITHMETIC for each in readers):
            continue  # a mean of bf16 divides before it rounds
        count = math.prod(function.layouts[op.source].shape) // max(math.prod(layout.shape), 1)
        total = program.names.new(f"{name}_sum")
        function.layouts[total] = layout
        function.released.add(total)
        summing = Statement(
            f"{total} = torch.sum({', '.join([op.source, *map(repr, op.args[1:])])})", statement.comment
        )
        function.statements.insert(function.statements.index(statement), summing)
        statement.set_code(f"{name} = torch.div({total}, {count})")
