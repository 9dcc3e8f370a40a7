"""A rank file with two halves, bound to the script's model: whether it holds for a call, and its inputs."""

from functools import lru_cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from flatstep.errors import FlatstepError
from flatstep.files.damage import how_to_restore
from flatstep.files.layout import Layout
from flatstep.files.manifest import Manifest
from flatstep.files.ranges import parse_ranges
from flatstep.files.size import Point
from flatstep.files.sizes import point_text
from flatstep.training.attaching import conditions
from flatstep.training.attaching.binding import Binding
from flatstep.training.attaching.block_mesh import ELSEWHERE, Ballot, BlockMesh
from flatstep.training.attaching.flat_call import FlatCall
from flatstep.training.attaching.forwarding import INNER, own_function
from flatstep.training.runtime.flat_step import FlatStep
from flatstep.training.runtime.ledger import Eager, Ledger, RanEagerly
from flatstep.training.runtime.loading import load_rank_file
from flatstep.training.witnessing.placeholders import Misled
from flatstep.workloads.parts import Arguments, Parts, Skeleton, call_with, text_of
from flatstep.workloads.sharding import locals_of

UNLOADED = "unloaded"
"""The kind of reason for a file that fits the model and does not load. A new recording would be no cure."""

_LONGEST_REST = 256
_REST_FOR_RECORDING = 12  # the model may be another one, and only a call that no file is tried on can be recorded
_RECORD_SIZES = "To have such sizes served, train once with FLATSTEP=record until they have come."


class BoundFile:
    """The file is loaded, and its kernels built, only when a call first fits it."""

    def __init__(
        self, name: str, path: Path, manifest: Manifest, model: nn.Module, ledger: Ledger, mesh: BlockMesh
    ) -> None:
        assert manifest.halves
        self.name, self._path, self.manifest, self._halves = name, path, manifest, manifest.halves
        self._model, self._ledger, self._mesh = model, ledger, mesh
        self._call = manifest.halves.call_on(mesh.rank)
        self._binding: Binding | None = None
        self._layouts: dict[tuple[int, ...], dict[str, Layout]] = {}
        self._tries, self._unfit = 0, Eager("")
        self.failures = 0
        """How many of the latest calls in a row it has not served."""
        self._rest, self._failure = 0, Eager("")

    def takes(self, parts: Parts, autocast: str | None) -> bool:
        return self._as_if_typical(parts) == self._call and autocast == self._halves.autocast

    def difference(self, parts: Parts, autocast: str | None) -> str:
        sizes, recorded, found = self.manifest.sizes, self._call, self._as_if_typical(parts)
        if sizes and (point := sizes.form.sizes_in(parts.tensors)) and not sizes.serves(point):
            asked = parse_ranges(self.manifest.settings.sizes)
            was_tried = all(point[name] in each.values for name, each in asked.items())
            advice = "Flattening found that such sizes do not work." if was_tried else _RECORD_SIZES
            return f"The call has {point_text(point)}, and {self.name} serves {sizes}. {advice}"
        for name in (name for name in recorded | found if recorded.get(name) != found.get(name)):
            now, was = (each.get(name, "missing") for each in (parts.texts, recorded))
            is_of_size = name in parts.tensors and name in self.manifest.batch
            is_of_size = is_of_size and parts.tensors[name].shape != self.manifest.batch[name].shape
            advice = f" {_RECORD_SIZES}" if is_of_size and self._ledger.flat else ""
            return f"The argument `{name}` is {now}, and was {was} when {self.name} was recorded.{advice}"
        return (
            f"Autocast is {autocast or 'off'}, and was {self._halves.autocast or 'off'} when {self.name} was recorded."
        )

    def _point(self, parts: Parts) -> Point | None:
        """The call's named sizes, if the file serves them."""
        sizes = self.manifest.sizes
        return point if sizes and sizes.serves(point := sizes.form.sizes_in(parts.tensors)) else None

    def _as_if_typical(self, parts: Parts) -> dict[str, str]:
        """The call's texts. A tensor that has the right layout for a served size is described at the typical one."""
        idle = self._halves.idle_numbers
        texts = parts.texts | {x: self._call[x] for x in idle if x in parts.numbers} if idle else parts.texts
        if not ((point := self._point(parts)) and self.manifest.sizes):
            return texts
        if (key := tuple(point.values())) not in self._layouts:
            self._layouts[key] = self.manifest.sizes.form.at(point)
        now, typical = self._layouts[key], self.manifest.batch
        fitting = {name: x for name, x in parts.tensors.items() if Layout.of(x) == now.get(name)}
        return texts | {name: text_of(typical[name], x.device, x.requires_grad) for name, x in fitting.items()}

    def fits_the_model(self) -> bool:
        try:
            self._weights_of_model().weights()
        except FlatstepError:
            return False
        return True

    def loaded(self, device: torch.device) -> ModuleType:
        """Raises `Eager`."""
        conditions.require_hardware(self.manifest, device)
        if not self._path.exists():
            raise Eager(f"There is no {self._path}. {how_to_restore(self._path)}", kind=UNLOADED)
        try:
            return _loaded(self._path, self._path.read_bytes())
        except Exception as reason:  # loading runs the file's own code, and a compiler
            raise Eager(str(reason), kind=UNLOADED) from None

    def __call__(self, arguments: Arguments, parts: Parts, ballot: Ballot) -> Any:
        """The model's outputs. If the file does not hold for this call, it raises `Eager` or `RanEagerly`."""
        binding = self._binding = self._binding or self._bind(arguments, parts)
        if binding.trust.retired:
            raise Eager(binding.trust.retired)
        conditions.require_repeatable(binding.device)
        try:
            weights = binding.step.weights()
        except FlatstepError as reason:
            raise Eager(str(reason)) from None
        conditions.require_own_memory(binding.written, weights, locals_of(parts.tensors))
        if self._rest:
            self._rest -= 1
            raise self._failure.again()
        call = FlatCall(binding, weights, parts.tensors, self._point(parts))
        try:
            outputs = call.forward(
                partial(call_with, own_function(self._model, self._halves.method), arguments), ballot
            )
        except Misled as problem:
            raise binding.stop(str(problem)) from None
        except RanEagerly as outcome:
            self._count_failure(outcome.reason, has_run=True)
            raise
        except Eager as reason:
            self._count_failure(reason, has_run=False)
            raise
        self.failures = 0
        self._ledger.flat += 1
        if self._ledger.flat == 1:
            self._ledger.say(f"Training through {self._path}. {conditions.needs(binding.device)}")
        return outputs

    def release_memory(self) -> None:
        if self._binding:
            self._binding.release_memory()

    def _count_failure(self, reason: Eager, has_run: bool) -> None:
        """An attempt costs time, so after a few failures in a row they get ever rarer."""
        if reason.kind in ("size", "grads", ELSEWHERE):  # these cost nothing, or another rank takes the rest
            return
        self.failures += 1
        self._failure = Eager(str(reason), kind=reason.kind)
        self._rest = min(2 ** max(self.failures - 3, 0) - 1, _LONGEST_REST)
        if has_run and self.failures == 2 and not self._ledger.flat:
            self._rest = _REST_FOR_RECORDING

    def _bind(self, arguments: Arguments, parts: Parts) -> Binding:
        """A model that does not fit may come to, as when it is unfrozen. Asking is slow, so it gets ever rarer."""
        self._tries += 1
        if self._tries.bit_count() == 1:
            try:
                step, skeleton = self._weights_of_model(), Skeleton(arguments, parts.tensors)
                return Binding(self.loaded(step.device), step, skeleton, self._ledger, self._mesh)
            except Exception as reason:
                self._unfit = reason.again() if isinstance(reason, Eager) else Eager(str(reason))
        raise self._unfit.again()

    def _weights_of_model(self) -> FlatStep:
        step = FlatStep(lambda *_: None, self.manifest, self._model, {}, lambda: vars(self._model).get(INNER))
        step.require_traced_model()
        return step


@lru_cache(maxsize=8)
def _loaded(path: Path, _contents: bytes) -> ModuleType:
    """Sharded blocks share one."""
    return load_rank_file(path)
