"""Decide whether a kernel is kept, and note why one is dropped, so that a low figure comes with its reason."""

import itertools

import torch
from torch import Tensor

from agent.compiler.backend import Backend, Times
from agent.compiler.kernels import Unbuilt
from agent.compiler.probing import Call, Probe
from flatstep.workloads.digest import canonical_nans


class ProbeNotes:
    """Puts kernels to their probes, and adds what it finds to a program's `notes`."""

    def __init__(self, backend: Backend, notes: list[str]) -> None:
        self._backend, self._notes = backend, notes
        self._kept: list[str] = []

    def has_atens_bits(self, name: str, probe: Probe, kernel: Call | Unbuilt) -> bool:
        """`name` tells the user which kernel it is."""
        if isinstance(kernel, Unbuilt):
            return self._drop(name, f"it does not compile. {kernel}")
        try:
            return bool(probe.matching([kernel])) or self._drop(name, first_difference(probe, kernel))
        except torch.AcceleratorError:
            raise  # after a fault on the device, no other kernel can run either
        except RuntimeError as error:
            return self._drop(name, f"its probe failed. {str(error)[:300]}")

    def is_worthwhile(self, name: str, probe: Probe, kernel: Call) -> bool:
        verdict = self._backend.is_worthwhile(probe, kernel)
        if not verdict:
            return self._drop(name, "it gains too little" + (f", at {verdict}" if isinstance(verdict, Times) else ""))
        if isinstance(verdict, Times):
            self._kept.append(f"{name}, at {verdict}")
        return True

    def finish(self) -> None:
        """Add one note for all the kernels that were timed and kept."""
        if self._kept:
            self._notes.append(f"Kept {'; '.join(self._kept)}")

    def _drop(self, name: str, reason: str) -> bool:
        self._notes.append(f"Dropped {name}: {reason}")
        return False


def first_difference(probe: Probe, kernel: Call) -> str:
    """Say where a kernel that has failed its probe differs from ATen. The values are the probe's, never the user's."""
    for inputs in itertools.chain(probe.draws(), probe.further_draws()):
        found, expected = _flat(kernel(*inputs)), _flat(probe.aten(*inputs))
        for number, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
            differs = (ours.view(torch.uint8) != theirs.view(torch.uint8)).view(len(ours), -1).any(1)
            if count := int(differs.sum()):
                at = int(differs.byte().argmax())
                return (
                    f"{count:,} of the {len(ours):,} elements of its result {number} have other bits than ATen's, "
                    f"the first being {ours[at].item()!r} for {theirs[at].item()!r}"
                )
    return "its bits differed from ATen's once and not when that was repeated, which suggests a race"


def _flat(results: Tensor | list[Tensor]) -> list[Tensor]:
    tensors = [results] if isinstance(results, Tensor) else results
    return [canonical_nans(each).clone(memory_format=torch.contiguous_format).view(-1) for each in tensors]
