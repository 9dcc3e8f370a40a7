"""Repeat some of an optimizer's steps with torch itself, and compare."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from flatten.eager.digest import Digester
from flatten.runtime.schedule import Schedule
from flatten.store.update import Update
from flatten.updating.flat_update import FlatUpdate, Groups
from flatten.updating.intercepting import step_eagerly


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

    def _unscale(
        self, grads: list[Tensor], inverse_scale: Tensor, eagerly: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        if not self._is_due or not (
            found := self._on_copies(lambda x: [x, self._file.measure(x, inverse_scale)], grads)
        ):
            return super()._unscale(grads, inverse_scale, eagerly)
        found_inf = eagerly()
        norms = torch.stack(torch._foreach_norm(grads, 2.0))
        self._compare("unscaling", found, [grads, norms, found_inf])
        return norms, found_inf

    def _total(self, norms: Tensor, order: list[int], eagerly: Callable[[], Tensor]) -> Tensor:
        total = super()._total(norms, order, eagerly)
        if self._is_due:
            found, total = self._digests(total), eagerly()
            self._compare("norm of the gradients", found, total)
        return total

    def _run(self, groups: Groups, clip: Tensor | None) -> None:
        def updated(copies: Groups) -> Groups:
            self._file.update(copies, clip)
            return copies

        found = self._on_copies(updated, groups) if self._is_due else None
        self._schedule.settle()
        if not found:
            return super()._run(groups, clip)
        if clip is not None:
            torch._foreach_mul_([grad for group in groups for grad in group["grads"]], clip)
        step_eagerly(self._optimizer, groups)
        self._compare("update", found, groups)

    def _on_copies(self, work: Callable[[Any], Any], tensors: Any) -> list[str] | None:
        """The digests of what `work` returns. None if the copies do not fit."""
        with suppress(torch.OutOfMemoryError):
            if self._schedule.has_room():
                copies = tree_map_only(Tensor, Tensor.clone, tensors)
                try:
                    return self._digests(work(copies))
                except torch.OutOfMemoryError:
                    raise
                except Exception as error:  # the file's own code
                    self.retired = f"The file's code for the optimizer failed: {error}"
                    return [self.retired]
        self._warn("A check of the optimizer's step against torch's was skipped, since it does not fit in memory.")
        return None

    def _digests(self, results: Any) -> list[str]:
        return [self._digest(x) for x in tree_leaves(results) if isinstance(x, Tensor)]

    def _compare(self, what: str, found: list[str], expected: Any) -> None:
        if found != self._digests(expected):
            self.retired = self.retired or f"A check has found that the file's {what} differs from torch's."
