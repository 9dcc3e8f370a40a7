"""The two functions that a script calls."""

import atexit
import sys
from pathlib import Path
from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from flatstep.files.stored import require_name
from flatstep.training.attaching.forwarding import ROUTER, install
from flatstep.training.attaching.router import Router
from flatstep.training.attaching.update_router import UpdateRouter
from flatstep.training.runtime.ledger import Counts, Eager, Ledger, chosen_mode
from flatstep.training.runtime.training_step import TrainingStep
from flatstep.training.updating.description import require_known
from flatstep.training.updating.intercepting import handler_of, intercept
from flatstep.workloads.source_lines import line_of

Model = TypeVar("Model", bound=nn.Module)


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
    mode = chosen_mode()
    if name is not None:
        require_name(name)
    inner = _unwrapped(model)
    if mode == "off":
        return model
    line = line_of(sys._getframe(1))
    if not vars(inner).get(ROUTER):
        atexit.register((ledger := Ledger(line)).say_if_unused)
        install(inner, Router(inner, Path(root).expanduser().resolve(), name, ledger, must_record=mode == "record"))
    if optimizer is not None:
        _attach_optimizer(_inner_optimizer(optimizer), vars(inner)[ROUTER], Ledger(line))
    return model


def counts(model: nn.Module | Optimizer | TrainingStep) -> Counts:
    """How many of the model's training calls were `flat` and how many `eager`, and the `reasons` for those.

    Given an attached optimizer, it counts that one's steps, and given a loaded step, that one's calls.
    """
    if isinstance(model, TrainingStep):
        return model.ledger.counts()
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
    except Eager as reason:
        return ledger.say(f"The optimizer runs as it is. {reason}")
    if not handler_of(optimizer):
        intercept(optimizer, UpdateRouter(optimizer, router, ledger))
