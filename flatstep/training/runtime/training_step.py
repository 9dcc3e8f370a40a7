"""What `load_step` gives: the flat step while its guards hold, and eager when they do not."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest
from flatstep.files.results import buffer_named
from flatstep.files.room import says_out_of_memory
from flatstep.files.target import Target
from flatstep.training.runtime import wrappers
from flatstep.training.runtime.flat_step import OTHER_BATCH, FlatStep, add_gradient, release_memory
from flatstep.training.runtime.guards import Guards
from flatstep.training.runtime.ledger import Eager, Ledger, RanEagerly
from flatstep.training.runtime.peers import Peers
from flatstep.training.runtime.rewind import Attempts, Snapshot
from flatstep.training.runtime.size_checks import size_checks_for
from flatstep.training.runtime.trust import Difference, Ticket, Trust
from flatstep.workloads import results, sharding
from flatstep.workloads.conditions import without_filling
from flatstep.workloads.digest import described_digests, rng_states
from flatstep.workloads.host_reads import HiddenReads
from flatstep.workloads.mesh import Mesh
from flatstep.workloads.step import Loss, Results, as_flattened, eager_results
from flatstep.workloads.torch_versions import fsdp_parameter_groups

_Flat = Callable[[], Results]


class TrainingStep:
    """Call it in place of forward and backward."""

    def __init__(
        self,
        file: ModuleType,
        manifest: Manifest,
        model: nn.Module,
        make_loss: Callable[[], Loss],
        ledger: Ledger,
        check: bool,
        check_every: int | None,
    ) -> None:
        self.model, self.manifest, self._make_loss, self.ledger = model, manifest, make_loss, ledger
        self._sharded = [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]
        self._reshard()
        wrappers.require_unwrapped(model, set(manifest.params))
        self._loss: Loss | None = None
        self._flat = FlatStep(file.step, manifest, model, {}, self._own_loss)
        self._flat.require_traced_model()
        self.device, target = self._flat.device, Target.parse(manifest.target)
        if target.world_size > 1:
            self._flat.groups = Mesh(target).groups
        self._peers = Peers(range(target.world_size))
        self._attempts, self._written = Attempts(file, self._peers), manifest.written
        self._guards = Guards(model, manifest.assumed, lambda: self._loss)
        self._trust = Trust(
            ledger,
            self.device,
            manifest.conditions,
            size_checks_for(manifest, Path(str(file.__file__)), model, self.device),
            checks=check,
            every=check_every,
            peers=self._peers,
            known_cause=self._changed_value,
        )
        self._has_run_eagerly = False
        self._file, self._hidden_reads = file, HiddenReads()

    def __call__(self, batch: Any, loss_scale: float | Tensor = 1.0) -> Tensor:
        """Stands for `(loss * loss_scale).backward()`, and returns the unscaled loss."""
        wrappers.require_no_ddp(self.model)
        self._reshard()
        with self.ledger.warning_later():  # a warning may raise, and the other ranks would then wait
            loss, reason = self._step(batch, loss_scale)
            if reason:
                self._has_run_eagerly = True
                self.ledger.count_eager(reason)
            else:
                if not self.ledger.flat:
                    self._guards.accept()
                self.ledger.flat += 1
        return loss

    def _own_loss(self) -> Loss:
        """It is made only once it is needed, since that imports the workload's file."""
        self._loss = self._loss or self._make_loss()
        return self._loss

    def _step(self, batch: Any, loss_scale: float | Tensor) -> tuple[Tensor, Eager | None]:
        """The loss, and why the call was eager if it was."""
        try:
            return self._flat_step(batch, loss_scale), None
        except RanEagerly as outcome:
            return outcome.value, outcome.reason.again()
        except Eager as failure:
            reason = failure.again()
        step = self._eager(batch, loss_scale)
        if not any(map(sharding.is_sharded, self.model.parameters())):
            return step(), reason
        # Under tp, autograd splits `.grad` in its own way.
        return self._accumulated(*eager_results(self.model, step)), reason

    def _flat_step(self, batch: Any, loss_scale: float | Tensor) -> Tensor:
        """Raises `Eager` or `RanEagerly` on all ranks, or on none."""
        ticket, flat, reason = self._trust.ticket(), None, Eager("A guard has failed on another rank.", kind="values")
        if ticket.is_due:
            self._own_loss()
        try:
            flat = self._prepare(batch, loss_scale, ticket)
        except Eager as failure:
            reason = failure.again()
        facts = not flat, ticket.is_due, ticket.is_due and not self._trust.has_room()
        is_unlike, is_due, lacks_room = self._peers.on_any(*facts)
        if is_unlike or not flat:
            raise reason.again()
        if is_due and not lacks_room and (loss := self._checked(flat, batch, loss_scale, ticket)) is not None:
            return loss
        if is_due:
            ticket.note_no_room()
            if self._peers.on_any(ticket.is_at_new_size)[0]:
                raise Eager("The check at a new size does not fit in memory.", kind="size")
        # Where an older manifest does not say what the step writes to, a snapshot takes a copy of the whole model.
        is_worth_it = self._written is not None or self._attempts.has_guards
        start = Snapshot(self.model, batch, self._written, self.device) if is_worth_it else None
        loss, grads = self._attempts.run(flat, start)
        self._flat.accumulate(grads)
        return loss

    def _prepare(self, batch: Any, loss_scale: float | Tensor, ticket: Ticket) -> _Flat:
        """The flat step on this batch. Raises `Eager` if a guard fails."""
        if lines := self._hidden_reads.lines:
            raise Eager(f"{lines[0]} reads values that this older rank file does not guard, so flatten again.")
        is_first = not (self.ledger.flat or self._has_run_eagerly)
        try:
            is_under_autocast = self._is_under_traced_autocast()
            weights, tensors = self._flat.weights(), self._flat.conform(batch)
        except Eager as reason:
            if is_first and reason.kind != OTHER_BATCH:  # the script is set up wrongly
                raise FlatstepError(str(reason)) from None
            raise
        # The first check shows whether a value matters. It may also be a cache that eager has yet to fill.
        if (change := self._guards.change()) and (change.is_of_code or not (is_first and ticket.is_due)):
            raise Eager(change.text, kind=change.path)
        ticket.note_size(self.manifest.sizes.form.sizes_in(tensors) if self.manifest.sizes else None, tensors)
        flat: _Flat = partial(without_filling, self._flat.run, weights, tensors, loss_scale)
        return torch.autocast(self.device.type, enabled=False)(flat) if is_under_autocast else flat

    def _is_under_traced_autocast(self) -> bool:
        if not torch.is_autocast_enabled(kind := self.device.type):
            return False
        if self.manifest.settings.autocast and torch.get_autocast_dtype(kind) == torch.bfloat16:
            return True
        raise Eager(
            "The step is called under autocast, and its casts were fixed when it was flattened. Call it outside "
            "autocast. To train under autocast, put that into the workload's loss, or set autocast = true."
        )

    def _checked(self, flat: _Flat, batch: Any, loss_scale: float | Tensor, ticket: Ticket) -> Tensor | None:
        """Make the step both ways, and leave the model as eager does. None means that eager has not fitted."""
        buffers = list(map(buffer_named, self.manifest.buffers))  # a changed model may write to more of them
        start = Snapshot(self.model, batch, None if self._written is None else [*self._written, *buffers], self.device)
        found = self._digests(self._attempts.run(flat, start), start)
        start.rewind()
        if (eager := self._eager_if_it_fits(batch, loss_scale)) is None:
            start.rewind()
            return None
        expected, loss = self._digests(eager, start), self._accumulated(*eager)
        try:
            ticket.require_equal(expected, found)
        except Difference as difference:
            raise FlatstepError(f"{difference} The gradients of this call are eager's.") from None
        except Eager as reason:
            raise RanEagerly(reason, loss) from None
        ticket.note_pass(eager[1].values())
        if self._written is None:
            self._written = [name for name, x in start.current().items() if not x.equal(start.saved[name])] + buffers
        if not self.ledger.flat and (change := self._guards.change_after_eager()):
            raise RanEagerly(Eager(change.text, kind=change.path), loss)
        return loss

    def _eager_if_it_fits(self, batch: Any, loss_scale: float | Tensor) -> Results | None:
        is_unknown = not (self.manifest.assumed or self.ledger.flat)
        try:
            with self._trust.measuring(), self._hidden_reads if is_unknown else nullcontext():
                return eager_results(self.model, self._eager(batch, loss_scale))
        except Exception as error:
            if self._peers.are_several or not says_out_of_memory(repr(error)):
                raise
        return None

    def _changed_value(self) -> str | None:
        change = self._guards.change_after_eager()
        return change and f"{change.text} Flatten the model as you train it."

    def _eager(self, batch: Any, loss_scale: float | Tensor) -> Callable[[], Tensor]:
        self._loss = self._loss or self._make_loss()
        release_memory(self._file)
        return partial(as_flattened, self.model, self.manifest, self._loss, batch, loss_scale)

    def _accumulated(self, loss: Tensor, grads: dict[str, Tensor]) -> Tensor:
        for name, grad in grads.items():
            add_gradient(self.model.get_parameter(name), grad)
        return loss

    def _digests(self, found: Results, start: Snapshot) -> dict[str, str]:
        return described_digests(results.outputs(*found) | start.current() | rng_states(self.device), self.device)

    def _reshard(self) -> None:
        """A forward pass alone, as in evaluation, leaves `fully_shard`'s root gathered."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]
            if not all(group.reduce_grads and group.all_reduce_grads for group in fsdp_parameter_groups(module)):
                raise FlatstepError("The step reduces gradients in each call. Leave set_requires_gradient_sync on.")
