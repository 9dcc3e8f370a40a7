"""A transformer's FLOPs by torchtitan's convention, so that MFU figures compare."""

from typing import Any


def flops_per_token(model: Any, *, embedding: Any, layers: int, heads: int, head_dim: int, seq_len: int) -> int:
    """6 N + 12 x layers x heads x head dim x sequence length.

    N leaves out `embedding`, the input embedding's weight, unless the output head shares it.
    Causal masks and grouped queries earn no discount, and recomputation does not count.
    """
    uses = sum(param is embedding for _, param in model.named_parameters(remove_duplicate=False))
    count: int = sum(param.numel() for param in model.parameters() if param is not embedding or uses > 1)
    return 6 * count + 6 * layers * heads * (2 * head_dim) * seq_len
