"""What `load_step` gives: the flat step while its guards hold, and eager when they do not."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.errors import FlatstepError, some_of
from flatstep.files.manifest import Manifest, changed_conditions
from flatstep.files.results import LOSS, differing
from flatstep.files.room import says_out_of_memory
from flatstep.files.target import Target
from flatstep.training.runtime import wrappers
from flatstep.training.runtime.flat_step import FlatStep, OtherBatch, Unlike, add_gradient
from flatstep.training.runtime.guards import Guards
from flatstep.training.runtime.peers import Peers
from flatstep.training.runtime.rewind import Attempts, NotFlat, Snapshot
from flatstep.training.runtime.schedule import Schedule
from flatstep.training.runtime.size_checks import SizeCase, SizeChecks
from flatstep.workloads import results, sharding
from flatstep.workloads.conditions import current_conditions, without_filling
from flatstep.workloads.digest import described_digests, rng_states
from flatstep.workloads.host_reads import HiddenReads
from flatstep.workloads.mesh import Mesh
from flatstep.workloads.settings import kernel_settings
from flatstep.workloads.step import Loss, Results, as_flattened, eager_results
from flatstep.workloads.torch_versions import fsdp_parameter_groups

_Flat = Callable[[], Results]
_NO_ROOM = "A check against eager does not fit in memory. Such checks are skipped."


class TrainingStep:
    """Call it in place of forward and backward."""

    def __init__(
        self,
        file: ModuleType,
        manifest: Manifest,
        model: nn.Module,
        make_loss: Callable[[], Loss],
        check: bool,
        check_every: int | None,
    ) -> None:
        self.model, self.manifest, self._make_loss = model, manifest, make_loss
        self._sharded = [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]
        self._reshard()
        wrappers.require_unwrapped(model, set(manifest.params))
        self._flat = FlatStep(file.step, manifest, model, {})
        self._flat.require_traced_model()
        self.device, target = self._flat.device, Target.parse(manifest.target)
        if target.world_size > 1:
            self._flat.groups = Mesh(target).groups
        self._peers = Peers(target.world_size)
        self._attempts, self._written = Attempts(file, self._peers), manifest.written
        self._loss: Loss | None = None
        self._guards = Guards(model, manifest.assumed, lambda: self._loss)
        self._schedule = Schedule(check, check_every, self.device)
        self._size_checks = None
        if manifest.sizes:
            self._size_checks = SizeChecks(manifest.sizes, Path(str(file.__file__)), model, self.device)
        self._case: SizeCase | None = None
        self._checks_sizes = check
        self._has_passed = False
        self.eager_reason: str | None = None
        """Why a call last ran eagerly. It is None while all calls have been flat."""
        self._hidden_reads = HiddenReads()
        self._notices: dict[str, str] = {}
        self._warned: set[str] = set()

    def __call__(self, batch: Any, loss_scale: float | Tensor = 1.0) -> Tensor:
        """Stands for `(loss * loss_scale).backward()`, and returns the unscaled loss."""
        loss = self._step(batch, loss_scale)
        while self._notices:
            kind, text = self._notices.popitem()
            if kind not in self._warned:
                self._warned.add(kind)
                warnings.warn(text, stacklevel=2)
        return loss

    def _step(self, batch: Any, loss_scale: float | Tensor) -> Tensor:
        wrappers.require_no_ddp(self.model)
        self._reshard()
        is_due = self._schedule.count_call()
        if is_due and not self._loss:
            self._loss = self._make_loss()
        flat = self._prepare(batch, loss_scale, is_due)
        is_due |= bool(flat and self._checks_sizes and self._case and self._case.is_new)
        is_unlike, is_due, lacks_room = self._peers.on_any(not flat, is_due, is_due and not self._schedule.has_room())
        try:
            if flat and is_unlike:
                raise NotFlat
            if flat and is_due and not lacks_room:
                return self._run_checked(flat, batch, loss_scale)
            if flat:
                return self._run(flat, batch, skips_check=is_due)
        except NotFlat as reason:
            self._note_eager("values", str(reason) or "A guard has failed on another rank.")
        step = self._eager(batch, loss_scale)
        if not any(map(sharding.is_sharded, self.model.parameters())):
            return step()
        return self._accumulated(*eager_results(self.model, step))  # under tp, autograd splits `.grad` in its own way

    def _prepare(self, batch: Any, loss_scale: float | Tensor, is_due: bool) -> _Flat | None:
        """The flat step on this batch, or None if a guard has failed."""
        for line in self._hidden_reads.lines[:1]:
            self._note_eager(line, f"{line} reads values that this older rank file does not guard, so flatten again.")
            return None
        try:
            is_under_autocast = self._is_under_traced_autocast()
            weights, tensors = self._flat.weights(), self._flat.conform(batch)
        except Unlike as reason:
            is_of_batch = isinstance(reason, OtherBatch)
            if not (is_of_batch or self._has_passed or self.eager_reason):  # the script is set up wrongly
                raise
            self._note_eager("batch" if is_of_batch else str(reason), str(reason))
            return None
        change = self._guards.change()
        # The first check shows whether a value matters. It may also be a cache that eager has yet to fill.
        if change and (change.is_of_code or self._has_passed or self.eager_reason or not is_due):
            self._note_eager(change.path, change.text)
            return None
        if self._size_checks and self.manifest.sizes and (point := self.manifest.sizes.form.sizes_in(tensors)):
            self._case = self._size_checks.case(point, tensors, kernel_settings())
            if problem := self._case.problem:
                self._note_eager("size", problem)
                return None
        flat: _Flat = partial(without_filling, self._flat.run, weights, tensors, loss_scale)
        return torch.autocast(self.device.type, enabled=False)(flat) if is_under_autocast else flat

    def _is_under_traced_autocast(self) -> bool:
        if not torch.is_autocast_enabled(kind := self.device.type):
            return False
        if self.manifest.settings.autocast and torch.get_autocast_dtype(kind) == torch.bfloat16:
            return True
        raise Unlike(
            "The step is called under autocast, and its casts were fixed when it was flattened. Call it outside "
            "autocast. To train under autocast, put that into the workload's loss, or set autocast = true."
        )

    def _run(self, flat: _Flat, batch: Any, skips_check: bool) -> Tensor:
        if skips_check and self._size_checks and self._peers.on_any(bool(self._case and self._case.is_new))[0]:
            raise NotFlat("The check at a new size does not fit in memory.")
        # Where an older manifest does not say what the step writes to, a snapshot takes a copy of the whole model.
        is_worth_it = self._written is not None or self._attempts.has_guards
        start = Snapshot(self.model, batch, self._written, self.device) if is_worth_it else None
        loss, grads = self._attempts.run(flat, start)
        self._flat.accumulate(grads)
        if skips_check:
            self._schedule.settle()
            self._notices["room"] = _NO_ROOM
        self._pass()
        return loss

    def _run_checked(self, flat: _Flat, batch: Any, loss_scale: float | Tensor) -> Tensor:
        """Make the step both ways. Whatever comes of it, the model is left as eager leaves it."""
        buffers = [f"buffer {name}" for name in self.manifest.buffers]  # a changed model may write to more of them
        names = None if self._written is None else [*self._written, *buffers]
        start = Snapshot(self.model, batch, names, self.device)
        found = self._digests(self._attempts.run(flat, start), start)
        start.rewind()
        if (eager := self._eager_if_it_fits(batch, loss_scale)) is None:
            start.rewind()
            return self._run(flat, batch, skips_check=True)
        wrong = list(differing([self._digests(eager, start)], [found]))
        loss = self._accumulated(*eager)
        is_certain = LOSS in wrong or not self._peers.are_several
        is_of_size = bool(wrong and self._case and self._case.takes_the_blame(some_of(wrong), is_certain))
        differs, is_explained = self._peers.on_any(bool(wrong), is_of_size)
        if differs and not is_explained:
            if self._case:
                self._case.distrust_all()
            raise FlatstepError(self._explain(wrong))
        if differs:
            self._note_eager("size", (self._case and self._case.problem) or "Another rank's size differs from eager.")
            return loss
        if self._case:
            self._case.note_pass(eager[1].values())
        self._schedule.settle()
        if self._written is None:
            self._written = [name for name, x in start.current().items() if not x.equal(start.saved[name])] + buffers
        if not self._has_passed and (change := self._guards.change_after_eager()):
            self._note_eager(change.path, change.text)
        else:
            self._pass()
        return loss

    def _eager_if_it_fits(self, batch: Any, loss_scale: float | Tensor) -> Results | None:
        is_unknown = not (self.manifest.assumed or self._has_passed)
        try:
            with self._schedule.measuring(), self._hidden_reads if is_unknown else nullcontext():
                return eager_results(self.model, self._eager(batch, loss_scale))
        except Exception as error:
            if self._peers.are_several or not says_out_of_memory(repr(error)):
                raise
        return None

    def _explain(self, wrong: list[str]) -> str:
        conditions = changed_conditions(self.manifest.conditions, current_conditions(self.device))
        if change := self._guards.change_after_eager():
            cause = f"{change.text} Flatten the model as you train it."
        else:
            cause = "The code of the model or the loss has changed, or the rank file is wrong for this call."
            if conditions:
                cause += f" These conditions also differ from those of its proof: {'; '.join(conditions)}."
        where = f"in {some_of(wrong)}" if wrong else "on another rank"
        return f"The loaded step differs from eager {where}. {cause} The gradients of this call are eager's."

    def _pass(self) -> None:
        if not self._has_passed:
            self._guards.accept()
        self._has_passed = True

    def _note_eager(self, kind: str, reason: str) -> None:
        """There is one warning for each kind."""
        self.eager_reason = reason
        self._notices[kind] = f"{reason} Such calls run eagerly."

    def _eager(self, batch: Any, loss_scale: float | Tensor) -> Callable[[], Tensor]:
        self._loss = self._loss or self._make_loss()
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
