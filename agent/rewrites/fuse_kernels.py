"""Fuse pointwise chains, with the norms, softmaxes and row sums among them, into CUDA kernels.

Each kernel is built and run beside the statements that it replaces, and is kept if it has their bits and is faster.
"""

from dataclasses import replace

from agent.compiler.cuda.backend import Cuda
from agent.compiler.fusion import fuse
from agent.compiler.kernels import Kernels
from agent.compiler.program import Function, Program, Statement

_NORMS_BACKWARD = ("_fused_rms_norm_backward", "native_layer_norm_backward")


def rewrite(program: Program) -> str:
    kernels = Kernels(program, "cuda")
    splits = [(function, *split) for function in program.functions for split in _split_norms(function)]
    if not fuse(program, Cuda(), kernels):
        return program.source
    for function, whole, of_input, of_weights in splits:
        if of_input in function.statements and of_weights in function.statements:  # no kernel took it
            first, second = sorted(map(function.statements.index, (of_input, of_weights)))
            function.statements[first] = whole
            del function.statements[second]
    return program.render()


def _split_norms(function: Function) -> list[tuple[Statement, Statement, Statement]]:
    """A norm's backward becomes two calls, since ATen must go on summing the weights' gradients over the rows."""
    splits = []
    for statement in list(function.statements):
        op, (first, *others) = function.op(statement), statement.results or [None]
        if not (op and op.name in _NORMS_BACKWARD and first and any(others) and isinstance(op.args[-1], list)):
            continue
        parts = []
        for names in ([first, *(None for _ in others)], [None, *others]):
            call = replace(op, args=[*op.args[:-1], [bool(name) for name in names]]).code()
            comment = ", ".join(str(function.layouts[name]) for name in names if name in function.layouts)
            parts.append(Statement(f"{', '.join(name or '_' for name in names)} = {call}", comment))
        place = function.statements.index(statement)
        function.statements[place : place + 1] = parts
        splits.append((statement, parts[0], parts[1]))
    return splits
