"""The routines of activations and their gradients."""

from typing import Any

import torch

from agent.compiler.cpu.routines.value import Operand

_STRIDES = (32, 16)  # ATen takes two vectors at a time, of 16 or 8 floats
_WIDEST_BF16_STRIDE = 64


def _arguments(given: dict[str, Any], y: Operand) -> str | None:
    """The tensors and their size, if all lie alike in memory."""
    tensors = [each for each in given.values() if isinstance(each, Operand)]
    if not all(x.is_dense and (x.shape, x.memory_order) == (y.shape, y.memory_order) for x in tensors):
        return None
    return f"{', '.join(map(str, tensors))}, {y}, {y.numel}"


def _suffix(given: dict[str, Any]) -> str:
    return "_backward" if "grad_output" in given else ""


def silu(given: dict[str, Any], y: Operand) -> list[str]:
    arguments = _arguments(given, y)
    return [f"silu{_suffix(given)}({arguments}, {stride});" for stride in _STRIDES] if arguments else []


def gelu(given: dict[str, Any], y: Operand) -> list[str]:
    arguments, form = _arguments(given, y), {"none": "erf", "tanh": "tanh"}.get(given["approximate"])
    if not (arguments and form):
        return []
    strides: tuple[int, ...] = _STRIDES if _leaves_a_tail(y.numel, max(_STRIDES)) else _STRIDES[:1]
    if y.dtype == "bfloat16":
        # Rounding would hide from the probe whether the few elements of a tail are computed as ATen does.
        strides = () if _leaves_a_tail(y.numel, _WIDEST_BF16_STRIDE) else (_WIDEST_BF16_STRIDE,)
    bodies = [f"gelu_{form}{_suffix(given)}({arguments}, {stride});" for stride in strides]
    return [f"gelu_onednn{_suffix(given)}({arguments});", *bodies] if form == "erf" else bodies


def _leaves_a_tail(size: int, stride: int) -> bool:
    """Whether a thread's share may end within a stride, however many of the threads take one."""
    return any(size % (threads * stride) for threads in range(1, torch.get_num_threads() + 1))
