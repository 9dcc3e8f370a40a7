"""Compare a file with eager on one call. The script has eager's results by then, so a difference harms nothing.

With a tape, eager is the model's torch calls, made again. Flattening has compared that with the model itself.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from flatstep.files.layout import Layout
from flatstep.files.results import OUTPUT, gradient_of
from flatstep.files.room import says_out_of_memory
from flatstep.training.attaching.binding import Binding, Tensors
from flatstep.training.runtime.ledger import Eager
from flatstep.training.runtime.rewind import Snapshot
from flatstep.training.runtime.trust import Ticket
from flatstep.workloads.digest import described_digests, rng_states
from flatstep.workloads.settings import all_settings, settings_in_force
from flatstep.workloads.sharding import local

_GRADIENT = gradient_of("")


class Check:
    """It costs one flat call beside eager's, which is made when eager's graph has been freed."""

    def __init__(self, binding: Binding, ticket: Ticket, may_skip: bool) -> None:
        self._may_skip = may_skip
        self._binding, self.ticket, self._settings = binding, ticket, all_settings()

    def note_forward(self, outputs: Tensors, start: Snapshot) -> None:
        """Takes eager's outputs. `start` has the state before them."""
        self._start, self._expected = start, self._digests(outputs, OUTPUT) | self._state(start)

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
        binding, ticket, expected = self._binding, self.ticket, self._digests(uses, _GRADIENT) | self._state(after)
        weights = weights | {name: buffer.detach() for name, buffer in binding.model.named_buffers()}
        weights |= binding.step.plain.read()
        if binding.peers.on_any(not binding.trust.has_room())[0]:
            return ticket.note_no_room()
        try:
            with binding.on_all_ranks(binding.has_guards):
                self._start.rewind()
                with settings_in_force(self._settings), torch.no_grad():
                    outputs, saved = binding.forward(weights, batch, self._start if self._may_skip else None)
                for name in binding.halves.outputs - outputs.keys() if self._may_skip else ():
                    del self._expected[OUTPUT + name]
                found_outputs = self._digests(outputs, OUTPUT) | self._state(after)
                del outputs
                before.rewind()
                found: dict[str, str] = {}
                for grads in binding.backward(weights, batch, saved, seeds, layouts):
                    found |= self._digests(grads, _GRADIENT)
            ticket.require_equal(self._expected, found_outputs)
            ticket.require_equal(expected, found | self._state(after))
            ticket.note_pass(uses.values())
        except Exception as error:
            if self._may_skip and isinstance(error, OverflowError):  # the next call is checked in its place
                return binding.skipping.count_waste()
            if binding.peers.are_several or not says_out_of_memory(repr(error)):
                reason = binding.reason_for(error)
                if not (isinstance(error, Eager) or binding.has_guards):  # an `expect` line may hold for the next batch
                    binding.count_setback(str(reason))
                raise reason.again() from None
            ticket.note_no_room()
        finally:
            after.rewind()

    def _digests(self, results: Mapping[str, Tensor], prefix: str) -> dict[str, str]:
        return described_digests({prefix + name: local(x) for name, x in results.items()}, self._binding.device)

    def _state(self, snapshot: Snapshot) -> dict[str, str]:
        """The digests of what the snapshot's tensors and the generators hold now."""
        return self._digests(snapshot.current() | rng_states(self._binding.device), "")
