"""Send each call of an attached model down the flat path or the eager one."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from flatstep.training.attaching import conditions
from flatstep.training.attaching.bound_file import UNLOADED, BoundFile
from flatstep.training.attaching.choices import Choices
from flatstep.training.attaching.forwarding import INNER, entrance_behind, own_function
from flatstep.training.attaching.recorder import Recorder
from flatstep.training.attaching.recorders import Recorders
from flatstep.training.attaching.shelf import Shelf, files_for
from flatstep.training.runtime.hooks import OF_MODULES
from flatstep.training.runtime.ledger import Eager, RanEagerly
from flatstep.workloads.casting import is_cached_by_autocast
from flatstep.workloads.parts import Arguments, Opaque, Parts, call_with

_BUCKETS = "DDP learns the order of its buckets from one eager backward pass."


class Router:
    """Stands for one method of the model."""

    def __init__(self, model: nn.Module, method: str, choices: Choices) -> None:
        self.model, self._method, self.ledger, self._must_record = model, method, choices.ledger, choices.must_record
        self._shelf = Shelf(model, method, choices.root, choices.name, choices.ledger)
        self.recorders = Recorders(partial(Recorder, model, self._shelf, choices))
        self._has_been_flat = False
        self._last_found: tuple[dict[str, nn.Parameter | None], str] = {}, ""

    def files_on(self, device: torch.device) -> list[BoundFile]:
        """Raises `Eager` if there is none to use."""
        if self._must_record:
            raise Eager("FLATSTEP is record.", is_news=False)
        return self._shelf.some_files(device)

    def route(self, arguments: Arguments) -> Any:
        if not torch.is_grad_enabled() or (first := self._trained_parameter()) is None:
            self.ledger.evaluations += 1
            return self._eager(arguments)
        parts = None
        try:
            conditions.require_plain_autograd()
            if self._method != "forward":
                _require_nothing_around_forward(self.model)
            parts = _parts_of(arguments)
            files = files_for(self.files_on(first.device), parts, first.device)
            if not conditions.is_ordering_buckets():
                value, self._has_been_flat = self._flat(files, arguments, parts), True
                return value
            self.ledger.count_eager(Eager(_BUCKETS, is_planned=True))
            parts = None
        except RanEagerly as outcome:
            self._count(outcome.reason)
            return outcome.value
        except Eager as reason:
            self._count(reason)
            parts = None if reason.kind == UNLOADED else parts
        if parts and not self._has_been_flat:
            return self.recorders.watch(arguments, parts, first.device)
        return self._eager(arguments)

    def _count(self, reason: Eager) -> None:
        self._shelf.release_memory()
        if self.model.training:
            self.ledger.count_eager(reason)
        else:
            self.ledger.evaluations += 1

    def _trained_parameter(self) -> nn.Parameter | None:
        """Under LoRA the search is long, so it starts where the last one has ended."""
        table, key = self._last_found
        if (param := table.get(key)) is not None and param.requires_grad:
            return param
        for module in self.model.modules():
            for key, param in module._parameters.items():
                if param is not None and param.requires_grad:
                    self._last_found = module._parameters, key
                    return param
        return None

    def _flat(self, files: list[BoundFile], arguments: Arguments, parts: Parts) -> Any:
        reasons = []
        for file in sorted(files, key=attrgetter("failures")):  # once the model's Python has run, no other gets a turn
            try:
                return file(arguments, parts)
            except Eager as reason:
                reasons.append(reason.again())
        raise min(reasons, key=lambda reason: reason.kind != UNLOADED).again()

    def _eager(self, arguments: Arguments) -> Any:
        return call_with(own_function(self.model, self._method), arguments)


def _require_nothing_around_forward(model: nn.Module) -> None:
    """Another method may call the model. It is recorded without its hooks, and without a wrapper of its `forward`."""
    entrance = entrance_behind(vars(model).get("forward"))
    is_wrapped = not entrance or entrance.own is not vars(model).get(INNER)
    if is_wrapped or any(getattr(model, f"_{kind}") for kind in OF_MODULES):
        raise Eager("The model has a hook of its own, or a wrapper around its `forward`, so only that is served.")


def _parts_of(arguments: Arguments) -> Parts:
    try:
        parts = Parts(arguments)
    except Opaque as problem:
        raise Eager(f"The model's argument {problem}.") from None
    if any(map(is_cached_by_autocast, parts.tensors.values())):
        raise Eager("An argument is a leaf that requires grad, and autocast would share its cast with other calls.")
    return parts
