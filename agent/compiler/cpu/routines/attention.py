"""The routines of flash attention."""

import math
from typing import Any

import numpy

from agent.compiler.cpu.routines.value import Operand


def _heads(x: Operand) -> str:
    strides = (stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.strides, strict=False))
    return f"{{{x}, {', '.join(map(str, strides))}}}"


def _attention_fields(given: dict[str, Any], out: Operand, logsumexp: Operand, *grads: Operand) -> str | None:
    q, k, v, mask, scale = (given[key] for key in ("query", "key", "value", "attn_mask", "scale"))
    if given["dropout_p"] != 0 or not isinstance(scale, float | None) or not isinstance(given["is_causal"], bool):
        return None
    if any(x.strides[3] != 1 or x.strides[2] < x.shape[3] or min(x.shape[2:]) == 1 for x in (q, k, v, out, *grads)):
        return None
    if mask and (len(mask.shape) != 4 or mask.strides[3] != 1 or mask.shape[3] != k.shape[2]):
        return None
    (batches, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    factor = numpy.float32(1 / math.sqrt(size) if scale is None else scale)
    numbers = (
        f"{batches}, {heads}, {kv_heads}, {queries}, {keys}, {size}, {factor!s}f, {str(given['is_causal']).lower()}"
    )
    return f"{{{numbers}, {', '.join(map(_heads, filter(None, (q, k, v, out, logsumexp, mask))))}}}"


def forward(given: dict[str, Any], out: Operand, logsumexp: Operand) -> list[str]:
    fields = _attention_fields(given, out, logsumexp)
    return [f"attention({fields});"] if fields else []


def backward(given: dict[str, Any], *results: Operand) -> list[str]:
    grads = (given["grad_out"], *results)
    fields = _attention_fields(given, given["out"], given["logsumexp"], *grads)
    if not (fields and all(each.is_dense for each in results)):
        return []
    return [f"attention_backward({fields}, {{{', '.join(map(_heads, grads))}}});"]
