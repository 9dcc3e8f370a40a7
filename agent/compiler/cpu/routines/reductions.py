"""The routines that sum along rows or columns: sums, LayerNorm and softmax."""

import math
from typing import Any

import numpy

from agent.compiler.cpu.numerics import C_TYPES
from agent.compiler.cpu.routines.value import Operand


def total(given: dict[str, Any], y: Operand) -> list[str]:
    x, dims = given["self"], given.get("dim")
    if not (isinstance(dims, list) and dims and x.shape and x.is_dense) or given["dtype"] is not None:
        return []
    order = x.memory_order
    summed = [place for place, dim in enumerate(order) if dim in dims or dim - len(x.shape) in dims]
    if not summed or summed[-1] - summed[0] >= len(summed):
        return []
    parts = order[: summed[0]], order[summed[0] : summed[-1] + 1], order[summed[-1] + 1 :]
    outer, terms, inner = (math.prod(x.shape[dim] for dim in part) for part in parts)
    if inner == 1:
        return [f"sum_rows({x}, {y}, {outer}, {terms});"]
    return [f"sum_columns({x}, {y}, {outer}, {terms}, {inner});"]


def _layer_norm_call(function: str, given: dict[str, Any], tensors: list[Operand | None], *more: str) -> list[str]:
    x, normalized = given["input"], given["normalized_shape"]
    if not (isinstance(normalized, list) and all(each.is_contiguous for each in tensors if each)):
        return []
    size = math.prod(x.shape[len(x.shape) - len(normalized) :])
    arguments = [*(str(each or "nullptr") for each in tensors), str(x.numel // size), str(size), *more]
    return [f"{function}<{C_TYPES[x.dtype]}>({', '.join(arguments)});"]


def layer_norm(given: dict[str, Any], *results: Operand) -> list[str]:
    if not (isinstance(given["eps"], float) and abs(given["eps"]) < 1e38):
        return []
    tensors = [given["input"], given["weight"], given["bias"], *results]
    return _layer_norm_call("layer_norm", given, tensors, f"{numpy.float32(given['eps'])!s}f")


def layer_norm_backward(given: dict[str, Any], *results: Operand | None) -> list[str]:
    tensors = [given[key] for key in ("grad_out", "input", "mean", "rstd", "weight")]
    return _layer_norm_call("layer_norm_backward", given, [*tensors, *results])


def _rows(dim: Any, *tensors: Operand) -> str | None:
    """The tensors, the number of rows and their size, if `dim` is the last one of contiguous tensors."""
    x = tensors[0]
    if not (x.shape and dim in (-1, len(x.shape) - 1) and all(each.is_contiguous for each in tensors)):
        return None
    return f"{', '.join(map(str, tensors))}, {x.numel // x.shape[-1]}, {x.shape[-1]}"


def softmax(given: dict[str, Any], y: Operand) -> list[str]:
    rows = _rows(given["dim"], given["self"], y)
    return [f"softmax_rows({rows}, false);"] if rows else []


def safe_softmax(given: dict[str, Any], y: Operand) -> list[str]:
    rows = _rows(given["dim"], given["self"], y)
    return [f"softmax_rows({rows}, true);"] if rows else []


def softmax_backward(given: dict[str, Any], result: Operand) -> list[str]:
    rows = _rows(given["dim"], given["grad_output"], given["output"], result)
    return [f"softmax_rows_backward({rows}, {fuses_tail});" for fuses_tail in ("false", "true")] if rows else []
