"""Wrappers around a model. The step runs none of their code, so it must not pass for a step of theirs."""

import gc
import weakref
from functools import cache

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from flatstep.errors import FlatstepError

_BY_HAND = "Use flatstep.attach or a target with dp, or reduce the gradients yourself, without DDP or in no_sync()."


def require_unwrapped(model: nn.Module, traced_names: set[str]) -> None:
    """A wrapper changes the names of the weights inside it, which would otherwise be reported as missing."""
    if traced_names <= {name for name, _ in model.named_parameters()}:
        return
    for name, module in model.named_modules():
        path = f"model.{name}".rstrip(".")
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise FlatstepError(
                f"{path} is a {type(module).__name__} wrapper, which the step cannot stand for. {_BY_HAND}"
            )
        if "_orig_mod" in module._modules:
            raise FlatstepError(f"{path} is a torch.compile wrapper. The step takes its place, so do not compile it.")
        if "_checkpoint_wrapped_module" in module._modules:
            raise FlatstepError(f"{path} is a checkpoint wrapper. Leave it out, and use the workload's ac setting.")


def require_no_ddp(model: nn.Module) -> None:
    """DDP reduces gradients only after a forward pass through the wrapper, so eager on `model` would not either."""
    if not (dist.is_initialized() and dist.get_world_size() > 1):
        return
    for wrapper in _ddp_wrappers():
        if wrapper.require_backward_grad_sync and not set(wrapper.parameters()).isdisjoint(model.parameters()):
            raise FlatstepError(
                "This model is inside DistributedDataParallel (DDP). The step goes around that wrapper, so no gradient "
                f"would be reduced and the ranks would drift apart. {_BY_HAND}"
            )


@cache
def _ddp_wrappers() -> weakref.WeakSet[DistributedDataParallel]:
    """Those that there are, and from now on each new one. A model does not know what is wrapped around it."""
    gc.collect()
    found = weakref.WeakSet(each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))

    def note(parent: nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            found.add(parent)

    register_module_module_registration_hook(note)
    return found
