"""A transformer's FLOPs by torchtitan's convention, so that MFU figures compare."""

from typing import Any

from torch import nn


def flops_per_token(
    model: Any, *, embedding: Any, layers: int, heads: int, head_dim: int, seq_len: int, top_k: int | None = None
) -> int:
    """6 N + 12 x layers x heads x head dim x sequence length.

    N leaves out `embedding`, the input embedding's weight, unless the output head shares it. It also leaves out
    other tables that are only looked up, such as one of positions.
    Of routed experts, which are stacked along their first dimension, `top_k` count.
    Causal masks and grouped queries earn no discount, and recomputation does not count.
    """
    uses = sum(param is embedding for _, param in model.named_parameters(remove_duplicate=False))
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    left_out = tables - {id(embedding)} if uses > 1 else tables | {id(embedding)}
    count = 0
    for name, param in model.named_parameters():
        if top_k and name.split(".")[-2:-1] == ["experts"]:
            count += param.numel() // len(param) * top_k
        elif id(param) not in left_out:
            count += param.numel()
    return 6 * count + 6 * layers * heads * (2 * head_dim) * seq_len
