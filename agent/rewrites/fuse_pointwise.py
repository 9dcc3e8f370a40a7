"""Fuse chains of pointwise ops, with the views, cats and paddings among them, into C++ loops.

Each kernel is built and compared with the statements that it replaces, and is dropped if a bit differs.
"""

import ast
import contextlib
import math
from pathlib import Path
from typing import Any

import torch

from agent.rewrites import NotApplicable
from agent.rewrites.elements import ARITHMETIC, BF16, PRELUDE, VIEWS
from agent.rewrites.fusion_groups import Group, find_groups
from agent.rewrites.loops import TooIntricate
from agent.rewrites.program import Function, Program, Statement
from flatten import kit
from flatten.digest import canonical_nans
from flatten.manifest import Layout
from flatten.rank_files import kit_name

_SPECIAL_VALUES = (0.0, -0.0, float("inf"), -float("inf"), float("nan"), 1e-40, 3e38)


def rewrite(program: Program) -> str:
    if program.device_type != "cpu":
        raise NotApplicable("its kernels are for CPUs")
    if kit.find_compiler() is None:
        raise NotApplicable("there is no C++ compiler; install one, or name it in CXX")
    found: list[tuple[Function, Group, str]] = []
    for function in program.functions:
        _split_means(function, program)
        for group in find_groups(function):
            with contextlib.suppress(TooIntricate):
                found.append((function, group, group.kernel.source()))
    trial_names = {source: f"kernel_{n}" for n, (_, _, source) in enumerate(found)}
    try:
        library = kit.Library(_library_source(trial_names))
    except RuntimeError as error:
        raise NotApplicable(str(error).replace("\n", " ")[:300]) from None

    names: dict[str, str] = {}  # of the C++ functions, by their source
    bindings: dict[str, str] = {}  # of the Python functions, by the arguments of `kernel`
    for function, group, source in found:
        inputs, outputs = (
            [_as_kit(function.layouts[name]) for name in side] for side in (group.arguments, group.results)
        )
        if not _matches_aten(library.kernel(trial_names[source], inputs, outputs), group, program.namespace):
            continue
        is_new = source not in names
        name = names[source] = names.get(source) or program.names.new(_kernel_name(group))
        declaration = f'"{name}", {inputs}, {outputs}'
        if declaration not in bindings:
            bindings[declaration] = name if is_new else program.names.new(name)
        _call_in_place(function, group, bindings[declaration])
    if not names:
        return program.source
    definitions = (node for node in program.tree.body if isinstance(node, ast.FunctionDef))
    program.insert_before(next(definitions), _definitions(program, names, bindings))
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


def _as_kit(layout: Layout) -> kit.Layout:
    return getattr(torch, layout.dtype), layout.shape, layout.strides


def _library_source(names: dict[str, str]) -> str:
    kernels = [f'extern "C" void {name}{source}' for source, name in names.items()]
    return "\n\n".join([PRELUDE, *[BF16] * any("bf16" in kernel for kernel in kernels), *kernels])


def _definitions(program: Program, names: dict[str, str], bindings: dict[str, str]) -> str:
    source, library = program.names.new("KERNELS"), program.names.new("library")
    lines = []
    if "Library" not in program.namespace:
        workload = Path(program.namespace["__file__"]).stem.rpartition("_rank")[0]
        lines += ["import runpy", "from pathlib import Path", ""]
        lines += [f'Library = runpy.run_path(str(Path(__file__).with_name("{kit_name(workload)}")))["Library"]', ""]
    lines += [f"{source} = r'''\n{_library_source(names)}\n'''", "", f"{library} = Library({source})"]
    lines.append("# The inputs and then the outputs of each kernel, as (dtype, shape, strides).")
    lines += [f"{name} = {library}.kernel({declaration})" for declaration, name in bindings.items()]
    return "\n".join(lines)


def _call_in_place(function: Function, group: Group, name: str) -> None:
    comment = ", ".join(str(function.layouts[result]) for result in group.results)
    call = Statement(f"{', '.join(group.results)} = {name}({', '.join(group.arguments)})", comment)
    function.statements = [
        call if statement is group.last else statement
        for statement in function.statements
        if statement is group.last or statement not in group.statements
    ]


def _matches_aten(kernel: Any, group: Group, namespace: dict[str, Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    for special_share in (0.0, 0.2):
        values = {name: _random(group.kernel.layouts[name], generator, special_share) for name in group.arguments}
        results = kernel(*(values[name] for name in group.arguments))
        exec("\n".join(statement.code for statement in group.statements), namespace, values)
        for name, result in zip(group.results, results if len(group.results) > 1 else [results], strict=True):
            if not torch.equal(_bytes(values[name]), _bytes(result)):
                return False
    return True


def _random(layout: Layout, generator: torch.Generator, special_share: float) -> torch.Tensor:
    length = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    values = torch.randn(length, generator=generator, dtype=torch.float64)
    places = torch.randint(length, (int(length * special_share),), generator=generator)
    values[places] = torch.tensor(_SPECIAL_VALUES, dtype=torch.float64)[places % len(_SPECIAL_VALUES)]
    return values.to(getattr(torch, layout.dtype)).as_strided(layout.shape, layout.strides)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return canonical_nans(tensor).flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
