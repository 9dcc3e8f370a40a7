"""Send each call of an attached model down the flat path or the eager one."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from flatstep.training.attaching import conditions
from flatstep.training.attaching.block_mesh import ELSEWHERE, OTHER_FILES, Ballot, BlockMesh, Traffic, has_other_ranks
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
_MESH = "One call has shown which ranks compute the model's calls together."


class Router:
    """Stands for one method of the model."""

    def __init__(self, model: nn.Module, method: str, choices: Choices) -> None:
        self.model, self._method, self.ledger, self._must_record = model, method, choices.ledger, choices.must_record
        self._choices, self._knows_its_mesh, self._refusal = choices, False, ""
        self._settle_on(BlockMesh())
        self._last_found: tuple[dict[str, nn.Parameter | None], str] = {}, ""

    def _settle_on(self, mesh: BlockMesh) -> None:
        self._peers, self._shelf = mesh.peers, Shelf(self.model, self._method, self._choices, mesh)
        self.recorders = Recorders(partial(Recorder, self.model, self._shelf, self._choices), bool(mesh.groups))
        self._has_been_flat = False

    def files_on(self, device: torch.device) -> list[BoundFile]:
        """Raises `Eager` if there is none to use."""
        if self._must_record:
            raise Eager("FLATSTEP is record.", is_news=False)
        return self._shelf.some_files(device)

    def route(self, arguments: Arguments) -> Any:
        if not torch.is_grad_enabled() or (first := self._trained_parameter()) is None:
            self.ledger.evaluations += 1
            return self._eager(arguments)
        if self._refusal:
            self._count(Eager(self._refusal))
            return self._eager(arguments)
        if self._knows_its_mesh or not has_other_ranks():
            return self._route(arguments, first.device, self._count)
        return self._find_mesh(arguments, first.device)

    def _find_mesh(self, arguments: Arguments, device: torch.device) -> Any:
        """Make the first call as if this rank were alone. If it is not, then no file serves that call on any rank."""
        self._settle_on(BlockMesh())  # `attach` may have come before the ranks knew of each other
        traffic, reasons = Traffic(), list[Eager]()
        value = self._route(arguments, device, lambda reason: reasons.append(reason.again()))
        self._knows_its_mesh = True
        if groups := traffic.groups([*self.model.parameters(), *tree_leaves(arguments)]):
            for recorder in self.recorders.all():
                recorder.stop()
            reasons = [Eager(_MESH, is_planned=True)]
            try:
                conditions.require_no_data_parallel_group(groups)
                self._settle_on(BlockMesh(groups))
            except Eager as refusal:
                self._refusal = str(refusal)
        for reason in reasons:
            self._count(reason)
        return value

    def _route(self, arguments: Arguments, device: torch.device, count: Callable[[Eager], None]) -> Any:
        parts, ballot = None, Ballot(self._peers)
        try:
            conditions.require_plain_autograd()
            if self._method != "forward":
                _require_nothing_around_forward(self.model)
            parts = _parts_of(arguments)
            files = files_for(self.files_on(device), parts, device)
            if conditions.is_ordering_buckets():
                parts = None
                raise Eager(_BUCKETS, is_planned=True)
            value, self._has_been_flat = self._flat(files, arguments, parts, ballot), True
            return value
        except RanEagerly as outcome:
            count(outcome.reason)
            return outcome.value
        except Eager as reason:
            ballot.object()
            is_no_cure = not parts or reason.kind in (UNLOADED, ELSEWHERE, OTHER_FILES)
            is_unrecorded = self._has_been_flat or self._peers.on_any(is_no_cure)[0]
            count(reason)
        if parts and not is_unrecorded:
            return self.recorders.watch(arguments, parts, device)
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

    def _flat(self, files: list[BoundFile], arguments: Arguments, parts: Parts, ballot: Ballot) -> Any:
        reasons = []
        for file in sorted(files, key=attrgetter("failures")):  # once the model's Python has run, no other gets a turn
            try:
                return file(arguments, parts, ballot)
            except Eager as reason:
                if ballot.is_binding:
                    raise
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
