"""Compare a costly file with eager on one layer of each kind. A new size then costs a fraction of an eager step."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from flatstep.files.layer_loops import skippable_layers, without_layers
from flatstep.files.layout import Layout
from flatstep.files.results import OUTPUT, gradient_of
from flatstep.training.attaching.eager_graph import EagerGraph, Tensors
from flatstep.training.runtime.flat_step import import_rank_file
from flatstep.training.runtime.rewind import Snapshot
from flatstep.training.runtime.trust import Ticket
from flatstep.workloads.conditions import without_filling
from flatstep.workloads.digest import described_digests, rng_states
from flatstep.workloads.parts import laid_out

_MOST_FAILURES = 3
_CPU = torch.device("cpu")

EagerCall = Callable[[Collection[str]], tuple[Tensors, EagerGraph]]
"""It makes the call without the given layers, and returns the outputs and their graph."""


class ShortCheck:
    """For a file on a CPU that has a tape. It can only pass a call: if it does not, the whole call is checked."""

    def __init__(self, path: Path) -> None:
        self._path, self._code, self._failures = path, path.read_bytes(), 0
        self._skipped = frozenset(skippable_layers(self._code.decode()))

    @cached_property
    def _file(self) -> ModuleType:
        return import_rank_file(self._path, without_layers(self._code, self._skipped))

    def passes(
        self,
        ticket: Ticket,
        eager: EagerCall,
        inputs: tuple[Tensors, Tensors],
        flags: dict[str, bool],
        seed_layouts: Mapping[str, Layout],
        start: Snapshot,
    ) -> bool:
        """`inputs` and `flags` are for the file's `forward`. All is put back to the `start` afterwards."""
        if not self._skipped or self._failures >= _MOST_FAILURES:
            return False
        seeds = _seeds(seed_layouts)
        try:
            outputs, graph = eager(self._skipped)
            with torch._C._DisableAutocast(), torch.no_grad():
                expected = _digests(outputs, graph.backward(seeds, retain_graph=False), start)
                del outputs, graph
                start.rewind()
                outputs, saved = without_filling(lambda: self._file.forward(*inputs, **flags))
                outputs = {name: output for name, output in outputs.items() if output is not None}
                grads = without_filling(self._file.backward, *inputs, saved, seeds)
                found = _digests(outputs, grads, start)
            if all(found.get(name, name.startswith(OUTPUT) and digest) == digest for name, digest in expected.items()):
                ticket.note_pass(grads.values())
                return True
            self._failures += 1
        except OverflowError:  # which the whole call will meet too
            pass
        except Exception:
            self._failures += 1
        finally:
            start.rewind()
        return False


def _seeds(layouts: Mapping[str, Layout]) -> Tensors:
    """The script's own are not known yet."""
    generator = torch.Generator().manual_seed(0)
    drawn = {name: torch.rand(x.shape, generator=generator, device=_CPU) + 0.5 for name, x in layouts.items()}
    return {name: laid_out(layout, drawn[name].to(getattr(torch, layout.dtype))) for name, layout in layouts.items()}


def _digests(outputs: Mapping[str, Tensor], grads: Tensors, state: Snapshot) -> dict[str, str]:
    results = {OUTPUT + name: x for name, x in outputs.items()} | {gradient_of(key): x for key, x in grads.items()}
    return described_digests(results | state.current() | rng_states(_CPU), _CPU)
