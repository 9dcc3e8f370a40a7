"""What the calls through one loaded file share, and how its tensors are tied into the script's autograd graph."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from flatstep.errors import FlatstepError
from flatstep.files.checked_sizes import CheckedSizes
from flatstep.files.layout import Layout
from flatstep.files.rank_files import checksum_of_body, tape_beside
from flatstep.files.results import buffer_named, input_of
from flatstep.files.size import Point
from flatstep.files.tape import Tape
from flatstep.files.uses import ARGUMENT, CAST, SEED, owner_of, source_of
from flatstep.training.attaching.block_mesh import BlockMesh, eager_elsewhere
from flatstep.training.attaching.chain import by_block
from flatstep.training.attaching.entangled import Relations
from flatstep.training.attaching.forwarding import INNER
from flatstep.training.attaching.short_check import ShortCheck
from flatstep.training.runtime.compiled_regions import require_in_program, serving
from flatstep.training.runtime.flat_step import FlatStep, release_memory
from flatstep.training.runtime.guards import Guards
from flatstep.training.runtime.ledger import Eager, Ledger
from flatstep.training.runtime.pausing import at_once, in_pieces
from flatstep.training.runtime.rewind import Snapshot, failed_guards
from flatstep.training.runtime.size_checks import size_checks_for
from flatstep.training.runtime.skipping import Skipping, can_skip
from flatstep.training.runtime.trust import Difference, Trust
from flatstep.training.witnessing.placeholders import Misled
from flatstep.training.witnessing.witness import tapes_by_size
from flatstep.workloads.conditions import without_filling
from flatstep.workloads.parts import Parts, Skeleton
from flatstep.workloads.sharding import Spec, local, spread
from flatstep.workloads.uses import cached_casts, has_own_grad_dtype

Tensors = dict[str, Tensor]

_MOST_SETBACKS = 2
_ANY_CALL = "any call"


class Binding:
    """A loaded file and a model that fits it."""

    relations: Relations
    """From the latest check."""

    def __init__(self, file: ModuleType, step: FlatStep, arguments: Skeleton, ledger: Ledger, mesh: BlockMesh) -> None:
        """`step` serves only to read the model's weights."""
        manifest, path = step.manifest, Path(str(file.__file__))
        assert manifest.halves
        self._file, self.step, self.arguments, self.ledger = file, step, arguments, ledger
        self.model, self.device, self.halves = step.model, step.device, manifest.halves
        self.tape_at = tapes_by_size(Tape.read(tape_beside(path)), self.device) if self.halves.has_tape else None
        self.guards = Guards(self.model, manifest.assumed, lambda: vars(self.model).get(INNER), is_inside=True)
        self.has_guards = hasattr(file, "expect")
        self.peers, self._groups = mesh.peers, [mesh.groups] if mesh.groups else []
        self.checksum, self._failed_guards = (checksum_of_body(path), failed_guards(file)) if mesh.groups else (0, [])
        self.output_specs: dict[str, Spec] = {}
        """Of those that are DTensors. Like the next two, it is from the latest check."""
        self.seed_specs: dict[str, Spec] = {}
        self.use_specs: dict[str, Spec] = {}
        self.skipping = Skipping(can_skip(file, manifest))
        self._backward = in_pieces(file, ast.parse(path.read_bytes())) if self.halves.can_pause else at_once(file)
        self.groups = by_block(self.halves.uses, manifest.blocks if self.halves.can_pause else ())
        """The keys of the uses whose gradients reach autograd together."""
        # A check may make a second set of gradients. All else that it needs, eager has just freed.
        trained = (layout for name, layout in manifest.params.items() if name not in manifest.frozen)
        sizes = size_checks_for(manifest, path, self.model, self.device)
        self.trust = Trust(ledger, self.device, manifest.conditions, sizes, sum(layout.nbytes for layout in trained))
        is_worth_cutting = manifest.is_costly and self.halves.has_tape and self.device.type == "cpu"
        self.short_check = ShortCheck(path) if is_worth_cutting else None
        self.outputs: Skeleton | None = None
        """What the model returns, from the first check. It is empty if the model's Python gives that in each call."""
        self.output_texts: dict[str, str] = {}
        self._tries = self._setbacks = 0
        self._earlier_runs = CheckedSizes(path, f"{path} {ledger.line}")
        self.trust.retired = self._earlier_runs.outcomes.get(_ANY_CALL)
        self.written = [input_of(name)[1] for name in manifest.written or ()]
        self._sources = list(map(source_of, self.halves.uses))
        self.cast_weights = list(dict.fromkeys(owner_of(source) for source in self._sources if source.endswith(CAST)))
        self._mixed = {name for name in self.cast_weights if name in self._sources}

    def forward(self, weights: Tensors, batch: Tensors, start: Snapshot | None = None) -> tuple[Tensors, Any]:
        """Given the state at its `start`, the call may leave rows out. It then lacks the outputs that have those."""
        if start:
            with suppress(OverflowError):
                outputs, saved = self._forward(weights, batch, may_skip=True)
                # A write to a view among the outputs must show in its base.
                if all(set(self.relations.aliases.get(name, ())) <= {None, *outputs} for name in outputs):
                    return outputs, saved
                del outputs, saved
            self.skipping.count_waste()
            start.rewind()
        return self._forward(weights, batch)

    def _forward(self, weights: Tensors, batch: Tensors, **flags: bool) -> tuple[Tensors, Any]:
        # Eager's batch norm counts no write to its statistics, which the graph of a checked call may have saved.
        weights = weights | {name: weights[name].data for name in self.written if name in weights}
        with torch._C._DisableAutocast():
            forward = partial(self._file.forward, **flags)
            outputs, saved = serving(self.model, without_filling, forward, weights, batch, *self._groups)
        return {name: output for name, output in outputs.items() if output is not None}, saved

    def backward(
        self, weights: Tensors, batch: Tensors, saved: Any, seeds: Tensors, layouts: Mapping[str, Layout]
    ) -> Iterator[Tensors]:
        """The uses' gradients, piece by piece. Where a size is 1, a seed's stride may differ from its layout's."""
        seeds = {name: local(seeds[name]).as_strided(shape, strides) for name, (_, shape, strides) in layouts.items()}
        pieces = self._backward(weights, batch, saved, seeds, *self._groups)
        while (piece := serving(self.model, without_filling, next, pieces, None)) is not None:
            piece |= {key: spread(piece[key], spec) for key, spec in self.use_specs.items() if key in piece}
            yield piece

    @contextmanager
    def on_all_ranks(self, may_fail: bool = True) -> Iterator[None]:
        """If what is in here raises `Eager` on one rank, after its collectives, or a guard fails, then all raise."""
        self._failed_guards.clear()
        try:
            yield
            for failure in self._failed_guards:
                raise Eager(failure, kind="values")
        except Eager:
            self.peers.on_any(True)
            raise
        if may_fail and self.peers.on_any(False)[0]:
            raise eager_elsewhere()

    def require_compiled_functions(self) -> None:
        """Ask after an eager call, which may compile them. In the midst of the file, no rank could stop alone."""
        try:
            require_in_program(self.halves.compiled)
        except FlatstepError as problem:
            raise self.trust.retire(f"{problem} Flatten the model again.") from None

    def release_memory(self) -> None:
        release_memory(self._file)

    def changed_by_a_call(self, is_checked: bool) -> list[str]:
        """For a snapshot. Without a tape, a changed model may write to any buffer before a guard fails."""
        manifest = self.step.manifest
        buffers = list(map(buffer_named, manifest.buffers)) if is_checked and not self.tape_at else []
        return [*(manifest.written or ()), *buffers]

    def count_try(self) -> bool:
        """Whether this is the first call that the file is tried on."""
        self._tries += 1
        return self._tries == 1

    def fits_the_model(self) -> bool:
        try:
            self.step.weights()
        except FlatstepError:
            return False
        return True

    def accept(self, outputs: Parts, value: object = None) -> None:
        """After the first check. Without a tape, the model and the form of its `value` must now stay as they are."""
        self.outputs, self.output_texts = Skeleton(value, outputs.tensors), outputs.texts_without_sizes
        if not self.tape_at:
            self.guards.accept()
        if self.trust.size_checks:
            self.trust.size_checks.expect_outputs(self.output_texts)

    def grad_outputs(self, point: Point | None) -> dict[str, Layout]:
        if not point:
            return self.halves.grad_outputs
        layouts = self.step.batch_at(point)
        return {name: layouts.get(SEED + name, layout) for name, layout in self.halves.grad_outputs.items()}

    def reason_for(self, error: Exception) -> Eager:
        """Why a call is eager's, after the file or a check has raised `error`."""
        if isinstance(error, Misled) or (self.peers.are_several and not isinstance(error, Eager)):
            raise error  # in the second case, the other ranks may be inside a collective
        if isinstance(error, Difference):
            return self.trust.retire(f"{error} The call has eager's results.")
        if isinstance(error, Eager):
            return error.again()
        return Eager(f"The flat call has stopped: {str(error).rstrip('.')}.", kind="values")

    def count_setback(self, reason: str) -> None:
        """One backward pass has cost more than eager's would have."""
        self._setbacks += 1
        if self._setbacks >= _MOST_SETBACKS:
            self.trust.retire(reason)

    def stop(self, reason: str) -> FlatstepError:
        """For a call that can be neither flat nor eager's. Later runs from this line do not use the file."""
        self._earlier_runs.note({_ANY_CALL: str(self.trust.retire(f"An earlier run has stopped. {reason}"))})
        return FlatstepError(
            f"{reason} So this call cannot have eager's bits, and flatstep stops before it changes a weight. "
            f"Start the script again: the model will then run eagerly, until you delete {self._earlier_runs.path}."
        )

    def casts(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Autocast's casts of the weights. It gives plain copies of those that `sources` must make in their turn."""
        self._in_turn = set(self.cast_weights) if self.cast_weights and has_hooks(tensors) else self._mixed
        casts = dict(cached_casts({name: tensors[name] for name in self.cast_weights if name not in self._in_turn}))
        for name in self._in_turn:
            casts[name + CAST] = tensors[name].detach().to(getattr(torch, str(self.halves.autocast)))
        return casts

    def sources(self, tensors: Mapping[str, Tensor], batch: Tensors) -> Tensors:
        """For each use, the tensor that autograd should add its gradient to.

        Autograd runs later nodes first. So a node for each use, made in eager's order, gives eager's sums, and runs
        the parameters' hooks in eager's order.
        """
        tensors = {**tensors, **{ARGUMENT + name: tensor for name, tensor in batch.items()}}

        def in_turn(source: str) -> Tensor:
            if not source.endswith(CAST):
                tensor = tensors[source]
                return tensor if has_own_grad_dtype(tensor) else tensor[...]  # a view's gradient would be rounded
            name = owner_of(source)
            return next(cached_casts({name: tensors[name]}))[1] if name in self._in_turn else tensors[source]

        return dict(zip(reversed(self.halves.uses), map(in_turn, reversed(self._sources)), strict=True))

    def casts_among(self, sources: Tensors) -> Tensors:
        pairs = zip(self._sources, self.halves.uses, strict=True) if self.cast_weights else ()
        return {name: sources[key] for name, key in pairs if name.endswith(CAST)}


def has_hooks(tensors: Mapping[str, Tensor]) -> bool:
    return any(x._backward_hooks or x._post_accumulate_grad_hooks for x in tensors.values())
