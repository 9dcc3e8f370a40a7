"""Make the large tensors in memory that the kit keeps between steps, so that no step waits for new pages.

That serves the results of kernels, and those of the ATen ops that can write into a given tensor.
"""

from dataclasses import replace

from agent.compiler import NotApplicable
from agent.compiler.kernels import Kernels
from agent.compiler.ops import Invariant, Op
from agent.compiler.program import Program
from flatstep.files.layout import Layout

_WORTH_KEEPING = 512 << 10  # bytes


def rewrite(program: Program) -> str:
    if not any(each.nbytes >= _WORTH_KEEPING for function in program.functions for each in function.layouts.values()):
        raise NotApplicable("it has no large tensor")
    kernels = Kernels(program, "cpu")
    if "class KeptMemory" not in kernels.header():
        raise NotApplicable("its kit is an older one; flatten the workload again, with --restart")
    for function in program.functions:
        for statement in function.statements:
            op, layout = function.op(statement), function.layouts.get(statement.target or "")
            is_large = layout and layout.nbytes >= _WORTH_KEEPING and layout.is_dense
            if op and layout and is_large and (code := _kept(op, layout, kernels.library)):
                statement.set_code(f"{statement.target} = {code}")
    kernels.add([], {}, [] if "release" in program.namespace else [f"release = {kernels.library}.keep_memory()"])
    return program.render()


def _kept(op: Op, layout: Layout, library: str) -> str | None:
    """The op with its result in kept memory, if it can be spelt so."""
    empty = f"{library}.empty({list(layout.shape)}, {list(layout.strides)}, torch.{layout.dtype})"
    if op.name == "empty_strided":
        return empty
    if op.name == "embedding_dense_backward" and layout.dtype == "float32":
        return _summed_rows(op, empty, layout.shape[1])
    if op.is_pure and not op.is_view and (keyword := op.out_keyword):
        return replace(op, kwargs=op.kwargs | {keyword: Invariant(empty)}).code()
    return None


def _summed_rows(op: Op, empty: str, width: int) -> str | None:
    """An embedding's gradient. Each token's rows are added up from zero, in their order."""
    given = op.by_name()
    if not given or given["scale_grad_by_freq"] is not False or type(padding := given["padding_idx"]) is not int:
        return None
    rows = f"{given['indices'].name}.reshape(-1), {given['grad_output'].name}.reshape(-1, {width!r})"
    cleared = f'.index_fill_(0, torch.tensor({padding}, device="cpu"), 0)' if padding >= 0 else ""
    return f"{empty}.zero_().index_add_(0, {rows}){cleared}"
