"""Fuse chains of pointwise ops, with the views, cats and paddings among them, into C++ loops.

Each kernel is built and compared with the statements that it replaces, and is dropped if a bit differs.
"""

import contextlib
import math

import torch

from agent.compiler.kernels import Kernels, signature
from agent.compiler.probing import Probe
from agent.compiler.program import Function, Program, Statement
from agent.rewrites.elements import ARITHMETIC, VIEWS
from agent.rewrites.fusion_groups import Group, find_groups
from agent.rewrites.loops import TooIntricate


def rewrite(program: Program) -> str:
    kernels = Kernels(program)
    found: list[tuple[Function, Group, str]] = []
    for function in program.functions:
        _split_means(function, program)
        for group in find_groups(function):
            with contextlib.suppress(TooIntricate):
                found.append((function, group, group.kernel.source(torch.get_num_threads())))
    trial_names = {source: f"kernel_{n}" for n, (_, _, source) in enumerate(found)}
    library = kernels.trial(_definitions(trial_names))

    names: dict[str, str] = {}  # of the C++ functions, by their source
    bindings: dict[tuple[str, str], str] = {}  # of the Python functions, by the arguments of `kernel`
    for function, group, source in found:
        layouts = signature(*([function.layouts[name] for name in side] for side in (group.arguments, group.results)))
        probe = Probe(group.statements, group.arguments, group.results, function.layouts, program.namespace)
        if not probe.matching([library.kernel(trial_names[source], layouts)]):
            continue
        is_new = source not in names
        name = names[source] = names.get(source) or kernels.new_name(_kernel_name(group))
        if (name, layouts) not in bindings:
            bindings[name, layouts] = name if is_new else kernels.new_name(name)
        _call_in_place(function, group, bindings[name, layouts])
    if not names:
        return program.source
    kernels.add(_definitions(names), {name: declaration for declaration, name in bindings.items()})
    return program.render()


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


def _kernel_name(group: Group) -> str:
    ops = [name.strip("_") for name in dict.fromkeys(group.ops) if name not in VIEWS]
    return "_".join(["fused", *ops[:4]])


def _definitions(names: dict[str, str]) -> list[str]:
    return [f'extern "C" void {name}{source}' for source, name in names.items()]


def _call_in_place(function: Function, group: Group, name: str) -> None:
    comment = ", ".join(str(function.layouts[result]) for result in group.results)
    call = Statement(f"{', '.join(group.results)} = {name}({', '.join(group.arguments)})", comment)
    function.statements = [
        call if statement is group.last else statement
        for statement in function.statements
        if statement is group.last or statement not in group.statements
    ]
