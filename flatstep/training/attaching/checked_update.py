"""Repeat some of an optimizer's steps with torch itself, and compare."""

from collections.abc import Mapping
from contextlib import suppress
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from flatstep.files.manifest import Manifest
from flatstep.training.runtime.flat_step import release_memory
from flatstep.training.runtime.ledger import Ledger
from flatstep.training.runtime.trust import Difference, Trust
from flatstep.training.updating.flat_update import FlatUpdate, Groups
from flatstep.training.updating.intercepting import step_eagerly
from flatstep.workloads.digest import described_digests


class CheckedUpdate(FlatUpdate):
    """In a step that is checked, the file works on copies, and the script gets torch's own results."""

    def __init__(
        self,
        file: ModuleType,
        manifest: Manifest,
        optimizer: Optimizer,
        params: Mapping[str, nn.Parameter],
        ledger: Ledger,
    ) -> None:
        update = manifest.update
        assert update
        super().__init__(file, update, optimizer, params)
        copies = sum((2 + len(update.state_keys(g))) * x.nbytes for g in update.groups for x in g.params.values())
        self._is_costly = manifest.is_costly and self._device.type == "cpu"
        self.trust = Trust(ledger, self._device, manifest.conditions, needed_bytes=copies)
        self.trust.known_cause = lambda: "The file's update is wrong for this step of the optimizer."

    def _run(self, groups: Groups) -> None:
        ticket = self.trust.ticket()
        if not ticket.is_due or (self._is_costly and ticket.may_be_short):
            return super()._run(groups)
        if (found := self._digests_on_copies(groups)) is None:
            ticket.note_no_room()
            return super()._run(groups)
        step_eagerly(self._optimizer, groups)
        try:
            ticket.require_equal(self._digests(groups), found)
        except Difference as difference:
            self.trust.retire(self.trust.retired or difference)
        ticket.note_pass()

    def _digests_on_copies(self, groups: Groups) -> dict[str, str] | None:
        """What the file makes of copies of the tensors. None if the copies do not fit."""
        release_memory(self._file)
        with suppress(torch.OutOfMemoryError):
            if self.trust.has_room():
                copies = tree_map_only(Tensor, Tensor.clone, groups)
                try:
                    self._call_file(copies)
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # the file's own code
                    self.trust.retire(f"The file's code for the optimizer failed: {error}")
                return self._digests(copies)
        return None

    def _digests(self, groups: Groups) -> dict[str, str]:
        tensors = {
            f"the optimizer's `{key}` for {name}": tensor
            for group, recorded in zip(groups, self._update.groups, strict=True)
            for key in ("params", "grads", "step", *self._update.state_keys(recorded))
            for name, tensor in zip(recorded.params, group.get(key, ()), strict=False)
        }
        return described_digests(tensors, self._device)
