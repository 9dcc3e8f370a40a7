"""Get between one optimizer's `step` and its work on tensors. All private API for that is here.

`step` itself still runs, with its checks, hooks and schedulers. Nothing but that one optimizer is changed.
"""

import inspect
import weakref
from collections.abc import Container
from typing import Any, Protocol

import torch
from torch._guards import TracingContext
from torch.optim import Optimizer

from flatstep.training.witnessing.scopes import is_capturing


class Handler(Protocol):
    """Updates some of an optimizer's parameters in torch's place."""

    def step(self) -> Container[int]:
        """Returns the ids of the parameters that it has updated. torch goes on with the others."""


def handler_of(optimizer: Optimizer) -> Handler | None:
    return getattr(vars(optimizer).get("_init_group"), "handler", None)


def intercept(optimizer: Optimizer, handler: Handler) -> None:
    """Have `handler` make the optimizer's steps. A copy or a pickle of the optimizer is an ordinary one."""
    reference: Any = weakref.ref(optimizer)
    done: Container[int] = ()

    def init_group(group: dict[str, Any], *lists: Any) -> Any:
        """`step` collects each group's tensors with this, and then updates what was collected."""
        nonlocal done
        this = reference()
        if not _is_captured():
            if group is this.param_groups[0]:
                done = handler.step()
            group = group | {"params": [param for param in group["params"] if id(param) not in done]}
        return type(this)._init_group(this, group, *lists)

    vars(init_group)["handler"] = handler
    vars(optimizer)["_init_group"] = init_group


def step_eagerly(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """Make torch's own step on these groups alone, without the optimizer's hooks. Call it with gradients off."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(defaults=optimizer.defaults, state=optimizer.state, param_groups=groups)
    inspect.unwrap(type(optimizer).step)(twin)


def _is_captured() -> bool:
    """Whether torch.compile or a CUDA graph records this step. A replay would skip the handler's checks."""
    if torch.compiler.is_compiling() or TracingContext.try_get() is not None:
        return True
    return is_capturing()
