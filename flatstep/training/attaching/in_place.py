"""The two functions that a script calls."""

import sys
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.stored import require_name
from flatstep.training.attaching.attachment import Attachment
from flatstep.training.attaching.choices import Choices
from flatstep.training.attaching.closing import say_closing_words_later
from flatstep.training.attaching.forwarding import ATTACHMENT
from flatstep.training.attaching.update_router import UpdateRouter
from flatstep.training.runtime.ledger import Counts, Eager, Ledger, chosen_mode
from flatstep.training.runtime.training_step import TrainingStep
from flatstep.training.updating.description import require_known
from flatstep.training.updating.intercepting import handler_of, intercept
from flatstep.workloads.source_lines import line_of

Model = TypeVar("Model", bound=nn.Module)


def attach(
    model: Model,
    optimizer: Optimizer | None = None,
    *,
    root: str | Path = ".",
    name: str | None = None,
    methods: Iterable[str] = (),
) -> Model:
    """Make the model's training calls faster, with the same bits. It changes the model in place, and returns it.

    >>> model = flatstep.attach(model, optimizer)

    With an `optimizer`, its update is made faster too, if it is torch's AdamW, Adam or SGD. The model's
    `methods` of these names are served as `forward` is.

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
    for method in (methods := [methods] if isinstance(methods, str) else list(methods)):
        if not isinstance(getattr(type(inner), method, None), FunctionType):
            raise FlatstepError(
                f"{type(inner).__name__} has no method {method!r}.{did_you_mean(method, dir(type(inner)))}"
            )
    if mode == "off":
        return model
    line = line_of(sys._getframe(1))
    if isinstance(inner, torch.jit.ScriptModule):
        Ledger(line).say("The model is TorchScript, so it runs as it is.")
        return model
    if not (attachment := vars(inner).get(ATTACHMENT)):
        attachment = Attachment(inner, Choices(Path(root).expanduser().resolve(), name, Ledger(line), mode == "record"))
        say_closing_words_later(attachment)
    attachment.serve(methods)
    if optimizer is not None:
        _attach_optimizer(_inner_optimizer(optimizer), attachment, Ledger(line))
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
    attachments = (vars(module).get(ATTACHMENT) for module in model.modules())
    return next((each.ledger.counts() for each in attachments if each), Counts())


def _unwrapped(model: nn.Module) -> nn.Module:
    return _unwrapped(model.module) if isinstance(model, DistributedDataParallel | nn.DataParallel) else model


def _inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand the script a wrapper."""
    inner = getattr(optimizer, "optimizer", None)
    return _inner_optimizer(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def _attach_optimizer(optimizer: Optimizer, attachment: Attachment, ledger: Ledger) -> None:
    try:
        require_known(optimizer)
    except Eager as reason:
        return ledger.say(f"The optimizer runs as it is. {reason}")
    if not handler_of(optimizer):
        intercept(optimizer, UpdateRouter(optimizer, attachment, ledger))
