"""Activation checkpointing of one block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

_SAVED_OPS = (
    "mm",
    "addmm",
    "bmm",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def checkpointed(forward: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """`mode` is `full`, or `selective`, which saves the results of matmuls and attention."""
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        saved = [getattr(torch.ops.aten, name).default for name in _SAVED_OPS]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, saved)
    return partial(checkpoint, forward, **options)
