"""Send each call of an attached model down the flat path or the eager one."""

from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flatstep.training.attaching import conditions
from flatstep.training.attaching.bound_file import UNLOADED, BoundFile
from flatstep.training.attaching.forwarding import install, plain_forward
from flatstep.training.attaching.recorder import Recorder
from flatstep.training.attaching.shelf import Shelf, files_for
from flatstep.training.attaching.snapshot import is_fsdp_unit
from flatstep.training.attaching.unread import LateOutputs
from flatstep.training.runtime.ledger import Eager, Ledger, RanEagerly
from flatstep.workloads.casting import is_cached_by_autocast
from flatstep.workloads.parts import Arguments, Opaque, Parts, call_with
from flatstep.workloads.workload import find_blocks

_BUCKETS = "DDP learns the order of its buckets from one eager backward pass."


class Router:
    """Stands for the model's `forward`."""

    def __init__(self, model: nn.Module, root: Path, name: str | None, ledger: Ledger, must_record: bool) -> None:
        self.model, self.ledger, self._must_record = model, ledger, must_record
        self._shelf = Shelf(model, root, name, ledger)
        self.recorder = Recorder(model, self._shelf, ledger, must_record)
        self.optimizers = 0
        """How many have been attached with the model."""
        self._root, self._name = root, name
        self._is_in_a_call = False
        self._last_found: tuple[dict[str, nn.Parameter | None], str] = {}, ""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(self, arguments: Arguments) -> Any:
        if self._is_in_a_call:  # the model calls itself
            return self._eager(arguments)
        LateOutputs.settle_all()
        if self._has_sharded_blocks:
            with self.ledger.as_one_call():
                return self._eager(arguments)
        self._is_in_a_call = True
        try:
            return self._route(arguments)
        finally:
            self._is_in_a_call = False

    def files_on(self, device: torch.device) -> list[BoundFile]:
        """Raises `Eager` if there is none to use."""
        if self._must_record:
            raise Eager("FLATSTEP is record.", is_news=False)
        return self._shelf.some_files(device)

    @cached_property
    def _has_sharded_blocks(self) -> bool:
        """`fully_shard` gathers a block's weights only around its call, so each such block gets a router of its own."""
        blocks = [block for _, block in find_blocks(self.model) if is_fsdp_unit(block)]
        recording = {(type(block), *(param.shape for param in block.parameters())): block for block in blocks}.values()
        for block in blocks:
            install(block, router := Router(block, self._root, self._name, self.ledger, self._must_record))
            if block not in recording:  # like blocks share one file
                router.recorder.stop()
        return bool(blocks)

    def _route(self, arguments: Arguments) -> Any:
        if not torch.is_grad_enabled() or (first := self._trained_parameter()) is None:
            self.ledger.evaluations += 1
            return self._eager(arguments)
        parts = None
        try:
            conditions.require_plain_autograd()
            parts = _parts_of(arguments)
            files = files_for(self.files_on(first.device), parts, first.device)
            if not conditions.is_ordering_buckets():
                return self._flat(files, arguments, parts)
            self.ledger.count_eager(Eager(_BUCKETS, is_planned=True))
            parts = None
        except RanEagerly as outcome:
            self._count(outcome.reason)
            return outcome.value
        except Eager as reason:
            self._count(reason)
            parts = None if reason.kind == UNLOADED else parts
        if parts and not self.ledger.flat:
            return self.recorder.watch(arguments, parts, first.device)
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
        return call_with(plain_forward(self.model), arguments)


def _parts_of(arguments: Arguments) -> Parts:
    try:
        parts = Parts(arguments)
    except Opaque as problem:
        raise Eager(f"The model's argument {problem}.") from None
    if any(map(is_cached_by_autocast, parts.tensors.values())):
        raise Eager("An argument is a leaf that requires grad, and autocast would share its cast with other calls.")
    return parts
