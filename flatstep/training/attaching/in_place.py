"""The two functions that a script calls."""

import atexit
import os
import sys
from pathlib import Path
from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from flatstep.errors import FlatstepError
from flatstep.files.stored import require_name
from flatstep.training.attaching.forwarding import ROUTER, install
from flatstep.training.attaching.ledger import Counts, Ledger
from flatstep.training.attaching.router import Router
from flatstep.training.attaching.update_router import UpdateRouter
from flatstep.training.updating.description import Unserved, require_known
from flatstep.training.updating.intercepting import handler_of, intercept
from flatstep.workloads.source_lines import line_of

Model = TypeVar("Model", bound=nn.Module)

_MODES = {"": "on", "1": "on", "true": "on", "0": "off", "false": "off"}
_MODES |= {mode: mode for mode in ("on", "off", "strict", "record")}


def attach(
    model: Model, optimizer: Optimizer | None = None, *, root: str | Path = ".", name: str | None = None
) -> Model:
    """Make the model's training calls faster, with the same bits. It changes the model in place, and returns it.

    >>> model = flatstep.attach(model, optimizer)

    With an `optimizer`, its update is made faster too, if it is torch's AdamW, Adam or SGD.

    The script's first run trains eagerly, and records the first calls under `root`. After `flatstep loop`, the same
    script runs through the optimized file. Any call that the file does not hold for runs eagerly.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach takes an nn.Module, not a {type(model).__name__}")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"attach takes a torch.optim.Optimizer after the model, not a {type(optimizer).__name__}")
    if not (mode := _MODES.get((typed := os.environ.get("FLATSTEP", "")).strip().lower())):
        raise FlatstepError(f"FLATSTEP is {typed!r}. It takes on, off, strict or record.")
    if name is not None:
        require_name(name)
    inner = _unwrapped(model)
    if mode == "off":
        return model
    line, is_strict = line_of(sys._getframe(1)), mode == "strict"
    if not vars(inner).get(ROUTER):
        atexit.register((ledger := Ledger(line, is_strict)).say_if_unused)
        install(inner, Router(inner, Path(root).expanduser().resolve(), name, ledger, must_record=mode == "record"))
    if optimizer is not None:
        _attach_optimizer(_inner_optimizer(optimizer), vars(inner)[ROUTER], Ledger(line, is_strict))
    return model


def counts(model: nn.Module | Optimizer) -> Counts:
    """How many of the model's training calls were `flat` and how many `eager`, and the `reasons` for those.

    Given an attached optimizer, it counts that one's steps.
    """
    if isinstance(model, Optimizer):
        handler = handler_of(_inner_optimizer(model))
        return handler.ledger.counts() if isinstance(handler, UpdateRouter) else Counts()
    routers = (vars(module).get(ROUTER) for module in model.modules())
    return next((router.ledger.counts() for router in routers if router), Counts())


def _unwrapped(model: nn.Module) -> nn.Module:
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel | nn.DataParallel) else model


def _inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand the script a wrapper."""
    inner = getattr(optimizer, "optimizer", None)
    return _inner_optimizer(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def _attach_optimizer(optimizer: Optimizer, router: Router, ledger: Ledger) -> None:
    try:
        require_known(optimizer)
    except Unserved as reason:
        return ledger.say(f"The optimizer runs as it is. {reason}")
    if not handler_of(optimizer):
        intercept(optimizer, UpdateRouter(optimizer, router, ledger))
