"""Build a model without its weights, and give each rank its own part of them later."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from flatstep.errors import FlatstepError
from flatstep.workloads import sharding
from flatstep.workloads.workload import Workload, set_parameter, tied_parameters


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Modules that are built here get parameters without memory. Their buffers keep their values."""

    def on_meta(_module: nn.Module, _name: str, param: nn.Parameter) -> Any:
        return param if param.is_meta else nn.Parameter(param.detach().to("meta"), param.requires_grad)

    with register_module_parameter_registration_hook(on_meta):
        yield


def materialize(workload: Workload, device: torch.device) -> None:
    """Put the model on `device`. What is on the meta device gets its values here, shard by shard."""
    model = workload.model
    blank = [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]
    if not blank:
        model.to(device)
        return
    stored = workload.checkpoint() if workload.checkpoint else {}
    if workload.init is None and (missing := [name for name in blank if name not in stored]):
        raise FlatstepError(f"{missing[0]} is on the meta device, so the Workload needs `init` or `checkpoint`.")
    ties = tied_parameters(model)
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
    for alias, name in ties.items():  # leaving the meta device makes a new parameter for each module
        set_parameter(model, alias, model.get_parameter(name))
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in stored:
                sharding.local(tensor).copy_(sharding.own_part(tensor, stored[name]))
            elif workload.init and name in blank:
                generator = torch.Generator(device).manual_seed(sharding.shard_seed(name, tensor))
                workload.init(name, sharding.local(tensor), generator)
