"""Calls that read a tensor's values on the host, without any op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from flatstep.workloads.source_lines import current_line

READS_ITSELF = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
# ATen's C++ reads these functions' integer tensors as lengths or split points, before it calls any op on them.
_READS_INTEGERS = {
    "tensor_split",
    "_pack_padded_sequence",
    "_pad_packed_sequence",
    "gru",
    "lstm",
    "rnn_tanh",
    "rnn_relu",
}
# These copy the values of the tensors that they find inside a list.
_READS_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def read_on_the_host(func: Callable[..., Any], arguments: list[Any]) -> list[Tensor]:
    name = getattr(func, "__name__", "").partition(".")[0]
    if func in READS_ITSELF:
        return arguments[:1]
    if name in _READS_INTEGERS:
        candidates = arguments[name == "tensor_split" :]  # what is split may hold integers too
        return [each for each in candidates if isinstance(each, Tensor) and each.dtype == torch.int64]
    if name in _READS_LISTS:
        lists = [each for each in arguments if isinstance(each, list | tuple)]
        return [each for each in pytree.tree_leaves(lists) if isinstance(each, Tensor)]
    return []


class HiddenReads(TorchFunctionMode):
    """Notes the lines at which torch's C++ makes such a read. The rank files of older manifests do not guard those."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in READS_ITSELF and read_on_the_host(func, [*args, *(kwargs or {}).values()]):
            self.lines.append(current_line())
        return func(*args, **(kwargs or {}))
