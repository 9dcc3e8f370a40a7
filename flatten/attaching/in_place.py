"""Put flatstep in front of a model's `forward`, and leave the model as ordinary as it was."""

import functools
import os
import sys
from pathlib import Path
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flatten.attaching.ledger import Counts, Ledger
from flatten.attaching.router import Router
from flatten.attaching.snapshot import INNER, ROUTER, plain_forward
from flatten.eager.source_lines import line_of
from flatten.errors import FlatstepError
from flatten.store.stored import require_name

Model = TypeVar("Model", bound=nn.Module)

_MODES = {"": "on", "1": "on", "true": "on", "0": "off", "false": "off"}
_MODES |= {mode: mode for mode in ("on", "off", "strict", "record")}


def attach(model: Model, *, root: str | Path = ".", name: str | None = None) -> Model:
    """Make the model's training calls faster, with the same bits. It changes the model in place, and returns it.

    >>> model = flatstep.attach(model)

    The script's first run trains eagerly, and records the first calls under `root`. After `flatstep loop`, the same
    script runs through the optimized file. Any call that the file does not hold for runs eagerly.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach takes an nn.Module, not a {type(model).__name__}")
    if not (mode := _MODES.get((typed := os.environ.get("FLATSTEP", "")).strip().lower())):
        raise FlatstepError(f"FLATSTEP is {typed!r}. It takes on, off, strict or record.")
    if name is not None:
        require_name(name)
    inner = _unwrapped(model)
    if mode == "off" or vars(inner).get(ROUTER):
        return model
    ledger = Ledger(line_of(sys._getframe(1)), is_strict=mode == "strict")
    _install(inner, Router(inner, Path(root).expanduser().resolve(), name, ledger, must_record=mode == "record"))
    return model


def counts(model: nn.Module) -> Counts:
    """How many of the model's training calls were `flat` and how many `eager`, and the `reasons` for those."""
    routers = (vars(module).get(ROUTER) for module in model.modules())
    return next((router.ledger.counts() for router in routers if router), Counts())


def _unwrapped(model: nn.Module) -> nn.Module:
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel | nn.DataParallel) else model


def _install(model: nn.Module, router: Router) -> None:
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
