"""Put a router in front of a model's `forward`, and leave the model as ordinary as it was."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from flatstep.workloads.parts import Arguments

ROUTER, INNER = "_flatstep_router", "_flatstep_forward"
"""Attributes of an attached model. It has the second if it had a `forward` of its own before."""


def plain_forward(model: nn.Module) -> Callable[..., Any]:
    return vars(model).get(INNER) or MethodType(type(model).forward, model)


def install(model: nn.Module, router: Callable[[Arguments], Any]) -> None:
    """Both stand-ins are methods, since libraries rebind `forward` as one. A copy or a pickle gets no router."""
    own = vars(model)
    if "forward" in own and not getattr(own["forward"], "is_flatstep", False):
        own[INNER] = own["forward"]

    @functools.wraps(getattr(own.get(INNER), "__func__", type(model).forward))
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (found := vars(self).get(ROUTER)) or found.model is not self:
            return plain_forward(self)(*args, **kwargs)
        return found(dict([*enumerate(args), *kwargs.items()]))

    vars(forward)["is_flatstep"], forward.__name__ = True, "forward"  # pickle finds a method by its name
    own.update({ROUTER: router, "forward": MethodType(forward, model)})
    own["_replicate_for_data_parallel"] = MethodType(_replicate_for_data_parallel, model)


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    """A replica is a shallow copy, whose `forward` would still be that of the first card's model."""
    replica: nn.Module = type(self)._replicate_for_data_parallel(self)
    if getattr(replica.forward, "is_flatstep", False):
        replica.forward = plain_forward(replica)
    return replica
