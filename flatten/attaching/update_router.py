"""Send each step of an attached optimizer through a rank file, or leave it to torch."""

import weakref
from collections.abc import Callable, Container
from contextlib import suppress

from torch import Tensor
from torch.optim import Optimizer

from flatten.attaching.checked_update import CheckedUpdate
from flatten.attaching.ledger import Eager, Ledger
from flatten.attaching.router import Router
from flatten.store.update import Update
from flatten.updating.description import Unserved, describe
from flatten.updating.flat_update import NoStateYet
from flatten.updating.held import release
from flatten.updating.intercepting import all_handlers

_RECORDED_STEPS = 8
_NOT_RECORDED = (
    "No file was recorded with this optimizer, its groups and its options. To make one, train for a few steps "
    "with FLATSTEP=record, and run `flatstep loop`."
)


class UpdateRouter:
    """The `Handler` of an attached optimizer. Its ledger counts steps."""

    def __init__(self, optimizer: Optimizer, router: Router, ledger: Ledger) -> None:
        self.ledger, self._router, self._reference = ledger, router, weakref.ref(optimizer)
        self._flat: CheckedUpdate | None = None
        self._steps = self._recorded_steps = 0
        self._clips = self._unscales = self._was_unserved = False
        self._unbound = Eager(""), False
        """Why there is no file, and whether that is as planned."""

    def unscale(self, inverse_scale: Tensor, eagerly: Callable[[], Tensor]) -> Tensor | None:
        self._unscales = True
        return flat.unscale(inverse_scale, eagerly) if (flat := self._measuring) else None

    def total_norm(self, grads: list[Tensor], eagerly: Callable[[], Tensor]) -> Tensor | None:
        if self._is_recording and not self._clips:
            own = {id(param) for param in self._router.model.parameters()}
            params = (param for group in self._optimizer.param_groups for param in group["params"])
            self._clips = {id(x.grad) for x in params if x.grad is not None and id(x) in own} == set(map(id, grads))
        return flat.total_norm(grads, eagerly) if (flat := self._measuring) else None

    def step(self) -> Container[int]:
        self._steps += 1
        if self._is_recording:
            self._record()
        if not self._flat and self._steps.bit_count() == 1:  # asking is slow, so it gets ever rarer
            self._bind()
        if not self._flat:
            self.ledger.count_eager(*self._unbound)
        elif self._flat.retired:
            release([param for group in self._optimizer.param_groups for param in group["params"]])
            self.ledger.count_eager(Eager(self._flat.retired))
        else:
            return self._flat_step(self._flat)
        return ()

    @property
    def _optimizer(self) -> Optimizer:
        optimizer = self._reference()
        assert optimizer is not None
        return optimizer

    @property
    def _measuring(self) -> CheckedUpdate | None:
        """Not while the steps are torch's, since a check that is due would be made before each of them."""
        return self._flat if self._flat and not self._flat.retired and not self._was_unserved else None

    @property
    def _is_recording(self) -> bool:
        return self._recorded_steps < _RECORDED_STEPS and self._router.recorder.is_recording

    def _flat_step(self, flat: CheckedUpdate) -> Container[int]:
        try:
            done = flat.step()
        except Unserved as reason:
            is_planned = isinstance(reason, NoStateYet)
            self._was_unserved = not is_planned
            self.ledger.count_eager(Eager(str(reason), is_news=not is_planned), is_planned)
            return ()
        self._was_unserved = False
        if flat.retired:
            self.ledger.count_eager(Eager(flat.retired))
        else:
            self.ledger.flat += 1
        return done

    def _describe(self) -> Update:
        release(list((params := dict(self._router.model.named_parameters())).values()))
        return describe(self._optimizer, {id(param): name for name, param in params.items()})

    def _record(self) -> None:
        self._recorded_steps += 1
        with suppress(Unserved):
            update = self._describe()
            update.clips, update.unscales = self._clips and len(update.dtypes) == 1, self._unscales
            self._router.recorder.note_update(self, update)

    def _bind(self) -> None:
        try:
            self._bind_to(self._describe())
        except Unserved as reason:
            self.ledger.say(f"The optimizer runs as it is. {reason}")
            self._unbound = Eager(str(reason), is_news=False), True
        except Eager as reason:
            self._unbound = reason.with_traceback(None), False

    def _bind_to(self, wanted: Update) -> None:
        params = dict(self._router.model.named_parameters())
        device = params[next(iter(wanted.layouts))].device
        offered = [(file, file.update) for file in self._router.files_on(device) if file.update]
        for file, update in offered:
            if update.model_copy(update={"clips": False, "unscales": False}) == wanted:
                self._flat = CheckedUpdate(file.loaded(device), update, self._optimizer, params, self.ledger.warn)
                return
        attached = [x for x in all_handlers() if isinstance(x, UpdateRouter) and x._router is self._router]
        if len(attached) > 1 and any(update.layouts.keys().isdisjoint(wanted.layouts) for _, update in offered):
            raise Unserved("A file serves one optimizer, and this model's file serves another one.")
        raise Eager(_NOT_RECORDED, is_news=not self._router.recorder.is_recording)
