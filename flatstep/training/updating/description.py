"""Say what a live optimizer does, or why no rank file can stand for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flatstep.files.layout import Layout
from flatstep.files.update import FLAGS, ParamGroup, Update
from flatstep.training.runtime.ledger import Eager

_ALGORITHMS = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
_NUMBERS = ("lr", "eps", "weight_decay", "momentum", "dampening")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def require_known(optimizer: Optimizer) -> None:
    if type(optimizer) not in _ALGORITHMS:
        kind = type(optimizer)
        raise Eager(f"Only torch's AdamW, Adam and SGD are fused, and this is {kind.__module__}.{kind.__name__}.")


def flags_of(group: Mapping[str, Any]) -> list[str]:
    if group["fused"]:
        raise Eager("With fused=True, the optimizer's update is one pass already.")
    for option in (option for option in ("capturable", "differentiable") if group.get(option)):
        raise Eager(f"The optimizer has {option}=True.")
    for number in (*(group.get(key, 0) for key in _NUMBERS), *group.get("betas", ())):
        if not isinstance(number, float | int):
            raise Eager(f"A rate of the optimizer is a {type(number).__name__}, and not a Python number.")
    if group.get("betas", (1,))[0] < 1e-6:  # then the sign of a zero in ATen's lerp depends on the element's place
        raise Eager("The optimizer's first beta is 0.")
    return [flag for flag in FLAGS if group.get(flag)]


def is_foreach(group: Mapping[str, Any], device: torch.device) -> bool:
    if group["foreach"] is None and group["fused"] is None:
        return device.type == "cuda"
    return bool(group["foreach"])


def trained_in(group: Mapping[str, Any], names: Mapping[int, str]) -> list[nn.Parameter]:
    """`names` are the model's, by the parameter's id. Any other parameter is left to torch."""
    return [param for param in group["params"] if param.grad is not None and id(param) in names]


def describe(optimizer: Optimizer, names: Mapping[int, str]) -> Update:
    """At a step. Raises `Eager`."""
    require_known(optimizer)
    groups = [(group, params) for group in optimizer.param_groups if (params := trained_in(group, names))]
    everything = [param for _, params in groups for param in params]
    if not everything:
        raise Eager("The optimizer has no parameter of the model that gets a gradient.")
    for param in everything:
        _require_plain(names[id(param)], param, everything[0].device)
    if len({param.data_ptr() for param in everything}) < len(everything):
        raise Eager("The optimizer updates one piece of memory twice.")
    described = [
        ParamGroup(params={names[id(param)]: Layout.of(param) for param in params}, flags=flags_of(group))
        for group, params in groups
    ]
    foreach = {is_foreach(group, everything[0].device) for group, _ in groups}
    if len(foreach) > 1:
        raise Eager("Some of the optimizer's groups have foreach=True, and some have not.")
    algorithm: Any = type(optimizer).__name__
    return Update(algorithm=algorithm, foreach=foreach.pop(), groups=described)


def _require_plain(name: str, param: Tensor, device: torch.device) -> None:
    assert param.grad is not None
    for tensor in (param, param.grad):
        if type(tensor) not in (nn.Parameter, Tensor):
            raise Eager(f"The parameter {name} or its gradient is a {type(tensor).__name__}.")
        if tensor.layout != torch.strided or tensor.dtype not in _DTYPES or tensor.device != device:
            raise Eager(f"The parameter {name} or its gradient is sparse, complex or on another device.")
    if not param.numel() or not Layout.of(param).is_dense:
        raise Eager(f"The parameter {name} is empty, or has gaps in memory.")
