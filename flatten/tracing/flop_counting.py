"""FLOPs from the ops that run, for models that do not state theirs."""

import math
from collections import Counter
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


def op_flops(func: Any, args: Any, kwargs: Any, result: Any) -> Counter[torch.dtype]:
    name = func.overloadpacket.__name__
    if name.startswith("_scaled_dot_product"):
        # As in `flatstep.workloads.models.flops`: backward is twice forward, with no discount for a mask.
        is_backward = name.endswith("backward")
        query, key, value = args[is_backward : is_backward + 3]
        pairs = math.prod(query.shape[:-1]) * key.shape[-2]
        return Counter({query.dtype: (4 if is_backward else 2) * pairs * (query.shape[-1] + value.shape[-1])})
    if name == "convolution_backward":
        # Each gradient takes as much as the forward pass. torch's formula forgets the groups in that of the weight.
        (grad_output, image, weight), is_transposed, wanted = args[:3], args[7], args[10]
        flops = 2 * sum(wanted[:2]) * (image if is_transposed else grad_output).numel() * math.prod(weight.shape[1:])
        dtype = weight.dtype
    elif name in ("_grouped_mm", "_scaled_grouped_mm", "_scaled_mm"):
        # MFU of fp8 is given against the bf16 peak, so that recipes compare.
        dtype, flops = (
            args[0].dtype if name == "_grouped_mm" else torch.bfloat16,
            2 * args[0].numel() * args[1].shape[-1],
        )
    elif func.overloadpacket in flop_registry:
        dtype, flops = args[0].dtype, flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
    else:
        return Counter()
    return Counter({dtype: flops if isinstance(flops, int) else 0})


def compute_dtype(flops_by_dtype: Counter[torch.dtype], default: torch.dtype) -> torch.dtype:
    """The dtype whose peak MFU is a share of: the narrowest that has at least a tenth of the FLOPs.

    Against the peak of a wider one, a step that mixes the two could pass 100%.
    """
    least = flops_by_dtype.total() / 10
    weighty = (dtype for dtype, flops in flops_by_dtype.most_common() if flops and flops >= least)
    return min(weighty, key=lambda dtype: dtype.itemsize, default=default)


class FlopCounter(TorchDispatchMode):
    """Of one rank, without what checkpointing computes again."""

    def __init__(self) -> None:
        super().__init__()
        self.by_dtype: Counter[torch.dtype] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor then calls this again, on this rank's part
        result = func(*args, **(kwargs or {}))
        if not (torch._C._current_autograd_node() and torch.is_grad_enabled()):
            self.by_dtype.update(op_flops(func, args, kwargs or {}, result))
        return result
