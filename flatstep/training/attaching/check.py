"""Compare a file with eager on one call. The script has eager's results by then, so a difference harms nothing.

With a tape, eager is the model's torch calls, made again. Flattening has compared that with the model itself.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from flatstep.errors import some_of
from flatstep.files.layout import Layout
from flatstep.files.results import OUTPUT, differing, gradient_of
from flatstep.files.room import says_out_of_memory
from flatstep.files.size import Point
from flatstep.training.attaching.binding import Binding, Tensors
from flatstep.training.attaching.ledger import Eager
from flatstep.training.runtime.rewind import Snapshot
from flatstep.training.runtime.size_checks import SizeCase
from flatstep.workloads.digest import described_digests, rng_states
from flatstep.workloads.settings import all_settings, kernel_settings, settings_in_force


class Check:
    """It costs one flat call beside eager's, which is made when eager's graph has been freed."""

    def __init__(self, binding: Binding, case: SizeCase | None) -> None:
        self._binding, self._case = binding, case
        self._settings, self._kernel_settings = all_settings(), kernel_settings()

    @classmethod
    def if_due(cls, binding: Binding, point: Point | None, arguments: Tensors) -> "Check | None":
        """Raises `Eager` if the file is known to differ at the call's sizes."""
        sizes = binding.size_checks
        case = sizes.case(point, arguments, kernel_settings()) if sizes and point else None
        if case and case.problem:
            raise Eager(case.problem, kind="size")
        return cls(binding, case) if binding.schedule.count_call() or (case and case.is_new) else None

    def note_forward(self, outputs: Tensors, start: Snapshot) -> None:
        """Of eager. `start` has the state before it."""
        self._start, self._expected = start, self._digests(outputs, OUTPUT, start)

    def compare(
        self,
        weights: Tensors,
        batch: Tensors,
        seeds: Tensors,
        uses: Tensors,
        layouts: Mapping[str, Layout],
        before: Snapshot,
        after: Snapshot,
    ) -> None:
        """Raises `Eager` at a difference. Eager's backward pass has made `uses` of `seeds`, between the snapshots."""
        binding, expected = self._binding, self._digests(uses, gradient_of(""), after)
        weights = weights | {name: buffer.detach() for name, buffer in binding.model.named_buffers()}
        try:
            if not binding.schedule.has_room():
                raise MemoryError
            self._start.rewind()
            with settings_in_force(self._settings), torch.no_grad():
                outputs, saved = binding.forward(weights, batch)
            self._require_equal(self._expected, self._digests(outputs, OUTPUT, after))
            del outputs
            before.rewind()
            found = binding.backward(weights, batch, saved, seeds, layouts)
            self._require_equal(expected, self._digests(found, gradient_of(""), after))
            if self._case:
                self._case.note_pass(uses.values())
        except Exception as error:
            if not says_out_of_memory(repr(error)):
                reason = binding.reason_for(error)
                if not (isinstance(error, Eager) or binding.has_guards):  # an `expect` line may hold for the next batch
                    binding.count_setback(str(reason))
                raise reason.again() from None
            binding.ledger.warn("A check against eager does not fit in memory, so it is skipped.")
            if self._case:
                self._case.note_no_room()
        finally:
            after.rewind()
        binding.schedule.settle(self._kernel_settings)

    def difference(self, wrong: str) -> Eager:
        if self._case and self._case.takes_the_blame(wrong):
            return Eager(str(self._case.problem), kind="size")
        if self._case:
            self._case.distrust_all()
        return Eager(self._binding.retire_for(wrong))

    def _require_equal(self, expected: dict[str, str], found: dict[str, str]) -> None:
        if wrong := list(differing([expected], [found])):
            raise self.difference(some_of(wrong))

    def _digests(self, results: Mapping[str, Tensor], prefix: str, state: Snapshot) -> dict[str, str]:
        """With what the tensors of `state` and the generators hold now."""
        device = self._binding.device
        named = {prefix + name: result for name, result in results.items()}
        return described_digests(named | state.current() | rng_states(device), device)
