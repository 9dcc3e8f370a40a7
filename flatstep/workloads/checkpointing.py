"""Activation checkpointing of one block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.settings import Settings

_GROUPS = {
    "matmul": ("mm", "addmm", "bmm", "_grouped_mm"),
    "attention": (
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
    ),
}


class Checkpointed(partial[Any]):
    """A block's forward under the `ac` setting. Its first argument is the forward that it wraps."""


def checkpointed(forward: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    options: dict[str, Any] = {"use_reentrant": False}
    if settings.ac == "selective":
        words = _GROUPS if settings.ac_save is None else settings.ac_save
        saved = [op for word in words for name in _GROUPS.get(word, [word]) for op in _overloads(name)]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
    return Checkpointed(checkpoint, forward, **options)


def _overloads(name: str) -> list[Any]:
    packet: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(packet, "overloads"):
        hint = did_you_mean(name, [*_GROUPS, *torch.ops.aten])
        raise FlatstepError(f"ac_save: {name!r} is no ATen op, and is not one of {', '.join(_GROUPS)}.{hint}")
    return [getattr(packet, overload) for overload in packet.overloads()]
