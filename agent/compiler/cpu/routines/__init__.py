"""C++ that may give an ATen op's bits with the kit's functions. A probe decides which of it does.

A routine takes the op's arguments by their names in its schema, and then its results. It returns
candidates, in which `$name` stands for the address of the file's tensor `name`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from agent.compiler.cpu.routines import activations, attention, batch_norm, convolutions, products, reductions
from agent.compiler.cpu.routines.value import Operand
from agent.compiler.ops import Op, Variable
from flatstep.files.layout import Layout


class _Routine(NamedTuple):
    write: Callable[..., list[str]]
    needs: str
    """A function of the kit. The kit beside a workload's files is as old as they are, and may lack it."""
    skips_results: bool = False
    """Whether it takes None for a result that the file does not bind."""


_ANY_FLOAT = {
    "gelu": _Routine(activations.gelu, "gelu_erf"),
    "gelu_backward": _Routine(activations.gelu, "gelu_erf_backward"),
    "native_layer_norm": _Routine(reductions.layer_norm, "layer_norm"),
    "native_layer_norm_backward": _Routine(reductions.layer_norm_backward, "layer_norm_backward", skips_results=True),
}
_ROUTINES = {
    "float32": {
        **_ANY_FLOAT,
        "mm": _Routine(products.mm, "matmul"),
        "addmm": _Routine(products.addmm, "matmul"),
        "bmm": _Routine(products.bmm, "matmul"),
        "convolution": _Routine(convolutions.forward, "matmul"),
        "convolution_backward": _Routine(convolutions.backward, "matmul", skips_results=True),
        batch_norm.FUNCTIONAL: _Routine(batch_norm.forward, "batch_norm"),
        "native_batch_norm_backward": _Routine(batch_norm.backward, "batch_norm_backward", skips_results=True),
        "sum": _Routine(reductions.total, "sum_rows"),
        "_softmax": _Routine(reductions.softmax, "softmax_rows"),
        "_safe_softmax": _Routine(reductions.safe_softmax, "softmax_rows"),
        "_softmax_backward_data": _Routine(reductions.softmax_backward, "softmax_rows_backward"),
        "silu": _Routine(activations.silu, "silu"),
        "silu_backward": _Routine(activations.silu, "silu_backward"),
        "_scaled_dot_product_flash_attention_for_cpu": _Routine(attention.forward, "attention"),
        "_scaled_dot_product_flash_attention_for_cpu_backward": _Routine(attention.backward, "attention_backward"),
    },
    "bfloat16": {
        **_ANY_FLOAT,
        "mm": _Routine(products.bf16_product, "bf16_matmul"),
        "addmm": _Routine(products.bf16_product, "bf16_matmul"),
    },
}


def candidates(op: Op, results: Sequence[str | None], layouts: Mapping[str, Layout], kit_header: str) -> list[str]:
    bound = [name for name in results if name]
    if not (bound and all(name in layouts for name in bound)):
        return []
    dtype = layouts[bound[0]].dtype
    routine = _ROUTINES.get(dtype, {}).get(op.name)
    if not (routine and f"void {routine.needs}(" in kit_header and (all(results) or routine.skips_results)):
        return []
    if not (arguments := op.by_name()):
        return []
    names = [*(each.name for each in arguments.values() if isinstance(each, Variable)), *bound]
    if not all(layouts[name].dtype == dtype and all(layouts[name].shape) for name in names):
        return []
    values = {name: Operand(name, *layouts[name]) for name in names}
    given = {key: values[each.name] if isinstance(each, Variable) else each for key, each in arguments.items()}
    return routine.write(given, *(values[name] if name else None for name in results))
