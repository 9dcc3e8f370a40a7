"""Send each step of an attached optimizer through a rank file, or leave it to torch."""

import weakref
from collections.abc import Container
from contextlib import suppress

from torch.optim import Optimizer

from flatstep.files.update import Update
from flatstep.training.attaching.attachment import Attachment
from flatstep.training.attaching.checked_update import CheckedUpdate
from flatstep.training.attaching.unread import LateOutputs
from flatstep.training.runtime.ledger import Eager, Ledger
from flatstep.training.updating.description import describe

_RECORDED_STEPS = 8
_NOT_RECORDED = (
    "No file was recorded with this optimizer, its groups and its options. To make one, train for a few steps "
    "with FLATSTEP=record, and run `flatstep loop`."
)


class UpdateRouter:
    """The `Handler` of an attached optimizer. Its ledger counts steps."""

    def __init__(self, optimizer: Optimizer, attachment: Attachment, ledger: Ledger) -> None:
        self.ledger, self._attachment, self._reference = ledger, attachment, weakref.ref(optimizer)
        self._flat: CheckedUpdate | None = None
        self._steps = self._recorded_steps = 0
        attachment.optimizers += 1
        self._unbound = Eager("")
        """Why there is no file."""

    def step(self) -> Container[int]:
        LateOutputs.settle_all()
        self._steps += 1
        if self._is_recording:
            self._record()
        if not self._flat and self._steps.bit_count() == 1:  # asking is slow, so it gets ever rarer
            self._bind()
        if not self._flat:
            self.ledger.count_eager(self._unbound)
        elif self._flat.trust.retired:
            self.ledger.count_eager(Eager(self._flat.trust.retired))
        else:
            return self._flat_step(self._flat)
        return ()

    @property
    def _optimizer(self) -> Optimizer:
        optimizer = self._reference()
        assert optimizer is not None
        return optimizer

    @property
    def _is_recording(self) -> bool:
        return self._recorded_steps < _RECORDED_STEPS and any(self._attachment.recorders())

    def _flat_step(self, flat: CheckedUpdate) -> Container[int]:
        try:
            done = flat.step()
        except Eager as reason:
            self.ledger.count_eager(reason.again())
            return ()
        if flat.trust.retired:
            self.ledger.count_eager(Eager(flat.trust.retired))
        else:
            self.ledger.flat += 1
        return done

    def _describe(self) -> Update:
        return describe(self._optimizer, {id(param): name for name, param in self._attachment.model.named_parameters()})

    def _record(self) -> None:
        self._recorded_steps += 1
        with suppress(Eager):
            next(self._attachment.recorders()).note_update(self, self._describe())

    def _bind(self) -> None:
        try:
            wanted = self._describe()
        except Eager as reason:
            return self._leave_alone(str(reason))
        if self._attachment.blocks:
            return self._leave_alone("A file serves one block of this model, and the optimizer is for all of them.")
        try:
            self._bind_to(wanted)
        except Eager as reason:
            self._unbound = reason.again()

    def _leave_alone(self, reason: str) -> None:
        """For an optimizer that no file could serve."""
        self.ledger.say(f"The optimizer runs as it is. {reason}")
        self._unbound = Eager(reason, is_planned=True)

    def _bind_to(self, wanted: Update) -> None:
        params = dict(self._attachment.model.named_parameters())
        device = params[next(iter(wanted.layouts))].device
        offered = [(file, update) for file in self._attachment.files_on(device) if (update := file.manifest.update)]
        for file, update in offered:
            if update == wanted:
                self._flat = CheckedUpdate(file.loaded(device), file.manifest, self._optimizer, params, self.ledger)
                return
        serves_another = any(update.layouts.keys().isdisjoint(wanted.layouts) for _, update in offered)
        if self._attachment.optimizers > 1 and serves_another:
            return self._leave_alone("A file serves one optimizer, and this model's file serves another one.")
        raise Eager(_NOT_RECORDED, is_news=not any(self._attachment.recorders()))
