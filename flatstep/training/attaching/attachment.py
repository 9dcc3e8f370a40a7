"""All that `attach` keeps for one model. It finds out through which entrances the script trains."""

import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flatstep.training.attaching.bound_file import BoundFile
from flatstep.training.attaching.choices import Choices
from flatstep.training.attaching.forwarding import INNER, Entrance, cover, cover_a_new_forward, entrance_behind, install
from flatstep.training.attaching.recorder import Recorder
from flatstep.training.attaching.router import Router
from flatstep.training.attaching.snapshot import is_fsdp_unit
from flatstep.training.attaching.unread import LateOutputs
from flatstep.training.runtime.assumptions import is_installed
from flatstep.training.runtime.ledger import Eager
from flatstep.workloads.parts import Arguments, Opaque, Parts, call_with
from flatstep.workloads.sharding import is_sharded
from flatstep.workloads.workload import find_blocks


class Attachment:
    """Each method has at most one entrance that is served, and a router behind that.

    What a library wraps around `forward`, such as autocast, stays outside. So a new entrance is served only after a
    training call through it has come to no other.
    """

    def __init__(self, model: nn.Module, choices: Choices, is_block: bool = False) -> None:
        self._is_block = is_block
        self.model, self._choices, self.ledger, self.outlook = model, choices, choices.ledger, choices.outlook
        self.optimizers = 0
        """How many have been attached with the model."""
        self._served: dict[str, tuple[Entrance, Router]] = {}
        self._is_in_a_call, self._entries = False, 0
        install(model, self)
        self._lookout = register_optimizer_step_pre_hook(partial(_look_for_a_new_forward, weakref.ref(model)))
        self._serve(cover(model, "forward"))
        for method in _methods_in_place_of_forward(type(model)):
            self._entrance_to(method)

    def __reduce__(self) -> tuple[Any, ...]:
        """For a class that copies its attributes in a way of its own."""
        return type(None), ()

    def serve(self, methods: Iterable[str]) -> None:
        for method in methods:
            if method not in self._served and (entrance := self._entrance_to(method)):
                self._serve(entrance)

    def enter(self, entrance: Entrance, arguments: Arguments) -> Any:
        self._entries += 1
        if self._is_in_a_call or entrance.leads_further:
            return call_with(partial(entrance.call, self.model), arguments)
        served, router = self._served.get(entrance.method, (None, None))
        if not (router and served is entrance):
            return self._follow(entrance, arguments)
        if torch.is_grad_enabled():
            self._lookout.remove()
        LateOutputs.settle_all()
        if self.blocks:
            with self.ledger.as_one_call():
                return call_with(partial(entrance.call, self.model), arguments)
        self._is_in_a_call = True
        try:
            return router.route(arguments)
        finally:
            self._is_in_a_call = False

    def files_on(self, device: torch.device) -> list[BoundFile]:
        """Raises `Eager` if there is none to use."""
        files: list[BoundFile] = []
        for _, router in self._served.values():
            try:
                files += router.files_on(device)
            except Eager as failure:
                reason = failure.again()
        if not files:
            raise reason.again()
        return files

    def recorders(self) -> Iterator[Recorder]:
        """Those that are making a recording."""
        for _, router in self._served.values():
            yield from (each for each in router.recorders.all() if each.is_recording)

    def _entrance_to(self, method: str) -> Entrance | None:
        """A recording has the class's method, so one that the script has replaced stays as it is."""
        own = vars(self.model)
        return entrance_behind(own[method]) if method in own else cover(self.model, method)

    def _serve(self, entrance: Entrance) -> None:
        if entrance.method == "forward":
            vars(self.model).pop(INNER, None)
            vars(self.model).update({INNER: entrance.own} if entrance.own else {})
        self._served[entrance.method] = entrance, Router(self.model, entrance.method, self._choices)

    def _follow(self, entrance: Entrance, arguments: Arguments) -> Any:
        entries, value = self._entries, call_with(partial(entrance.call, self.model), arguments)
        if not torch.is_grad_enabled():
            self.ledger.evaluations += self._entries == entries
        elif self._entries > entries:
            entrance.leads_further = True
        elif _needs_gradient(value):
            what = "a new `forward`" if entrance.method == "forward" else f"the method `{entrance.method}`"
            self.ledger.count_eager(
                Eager(f"One call has shown that the script trains through {what}.", is_planned=True)
            )
            self._serve(entrance)
        return value

    @cached_property
    def blocks(self) -> list["Attachment"]:
        """Each block of a parallel model is attached by itself.

        `fully_shard` gathers a block's weights only around its call, and the stages of a pipeline have only their
        blocks in common.
        """
        blocks = [block for _, block in find_blocks(self.model) if is_fsdp_unit(block)]
        if not (blocks or self._is_block) and (any(map(is_sharded, self.model.parameters())) or _is_in_a_pipeline()):
            blocks = [block for _, block in find_blocks(self.model, may_be_lone=True)]
        recording = {(type(block), *(param.shape for param in block.parameters())): block for block in blocks}.values()
        # Like blocks share one file.
        return [Attachment(block, replace(self._choices, may_record=block in recording), True) for block in blocks]


def _is_in_a_pipeline() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("torch.distributed.pipelining") for name in modules)


def _look_for_a_new_forward(reference: weakref.ref[nn.Module], *_: object) -> None:
    """Until a training call has come. Some wrappers call the `forward` of a model, and never the model."""
    if not torch.compiler.is_compiling() and (model := reference()) is not None:
        cover_a_new_forward(model)


def _methods_in_place_of_forward(kind: type[nn.Module]) -> list[str]:
    """The user's own public methods, if the class has no `forward`."""
    if kind.forward is not nn.Module.forward:
        return []
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    own = (
        name for name, x in members.items() if isinstance(x, FunctionType) and not is_installed(x.__code__.co_filename)
    )
    return [name for name in own if not (name.startswith("_") or hasattr(nn.Module, name))]


def _needs_gradient(value: object) -> bool:
    with suppress(Opaque):
        return any(tensor.requires_grad for tensor in Parts(value).tensors.values())
    return False
