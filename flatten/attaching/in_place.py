"""The two functions that a script calls."""

import atexit
import os
import sys
from pathlib import Path
from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flatten.attaching.forwarding import ROUTER, install
from flatten.attaching.ledger import Counts, Ledger
from flatten.attaching.router import Router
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
    atexit.register(ledger.say_if_unused)
    install(inner, Router(inner, Path(root).expanduser().resolve(), name, ledger, must_record=mode == "record"))
    return model


def counts(model: nn.Module) -> Counts:
    """How many of the model's training calls were `flat` and how many `eager`, and the `reasons` for those."""
    routers = (vars(module).get(ROUTER) for module in model.modules())
    return next((router.ledger.counts() for router in routers if router), Counts())


def _unwrapped(model: nn.Module) -> nn.Module:
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel | nn.DataParallel) else model
