"""Repeat some of an optimizer's steps with torch itself, and compare."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from flatstep.files.update import Update
from flatstep.training.runtime.schedule import Schedule
from flatstep.training.updating.flat_update import FlatUpdate, Groups
from flatstep.training.updating.intercepting import step_eagerly
from flatstep.workloads.digest import Digester


class CheckedUpdate(FlatUpdate):
    """In steps 1, 2, 4, 8 and so on, the file works on copies, and the script gets torch's own results."""

    def __init__(
        self,
        file: ModuleType,
        update: Update,
        optimizer: Optimizer,
        params: Mapping[str, nn.Parameter],
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(file, update, optimizer, params)
        self.retired = ""
        """Why it must not be used any more."""
        copies = sum((2 + len(update.state_keys(g))) * x.nbytes for g in update.groups for x in g.params.values())
        self._schedule = Schedule(True, None, self._device, needed_bytes=copies)
        self._is_due, self._warn, self._digest = self._schedule.count_call(), warn, Digester(0, self._device)

    def step(self) -> Container[int]:
        done = super().step()
        self._is_due = self._schedule.count_call()
        return done

    def _run(self, groups: Groups) -> None:
        found = self._digests_on_copies(groups) if self._is_due else None
        self._schedule.settle()
        if found is None:
            return super()._run(groups)
        step_eagerly(self._optimizer, groups)
        if found != self._digests(groups):
            self.retired = self.retired or "A check has found that the file's update differs from torch's."

    def _digests_on_copies(self, groups: Groups) -> list[str] | None:
        """What the file makes of copies of the tensors. None if the copies do not fit."""
        with suppress(torch.OutOfMemoryError):
            if self._schedule.has_room():
                copies = tree_map_only(Tensor, Tensor.clone, groups)
                try:
                    self._call_file(copies)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # the file's own code
                    self.retired = f"The file's code for the optimizer failed: {error}"
                return self._digests(copies)
        self._warn("A check of the optimizer's step against torch's was skipped, since it does not fit in memory.")
        return None

    def _digests(self, groups: Groups) -> list[str]:
        return [self._digest(x) for x in tree_leaves(groups) if isinstance(x, Tensor)]
