"""What the calls through one loaded file share, and how its tensors are tied into the script's autograd graph."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from flatten.attaching.forwarding import INNER
from flatten.attaching.ledger import Ledger
from flatten.eager.conditions import current_conditions
from flatten.eager.parts import Parts, Skeleton
from flatten.eager.uses import cached_casts
from flatten.ir.layout import Layout
from flatten.ir.size import Point
from flatten.ir.uses import ARGUMENT, CAST, SEED, owner_of, source_of
from flatten.runtime.flat_step import FlatStep
from flatten.runtime.guards import Guards
from flatten.runtime.schedule import Schedule
from flatten.runtime.size_checks import SizeChecks
from flatten.store.manifest import changed_conditions

Tensors = dict[str, Tensor]

_MOST_SETBACKS = 2


class Binding:
    """A loaded file and a model that fits it."""

    def __init__(self, file: ModuleType, step: FlatStep, arguments: Skeleton, ledger: Ledger) -> None:
        """`step` serves only to read the model's weights."""
        assert step.manifest.halves
        self.file, self.step, self.arguments, self.ledger = file, step, arguments, ledger
        self.model, self.device, self.halves = step.model, step.device, step.manifest.halves
        self.guards = Guards(self.model, step.manifest.assumed, lambda: vars(self.model).get(INNER), is_inside=True)
        self.schedule = Schedule(True, None, self.device)
        self.size_checks = None
        if sizes := step.manifest.sizes:
            self.size_checks = SizeChecks(sizes, Path(str(file.__file__)), self.model, self.device)
        self.outputs: Skeleton | None = None
        """From the first check."""
        self.output_texts: dict[str, str] = {}
        self._setbacks = 0
        self.retired: str | None = None
        """Why the file is used no more."""
        self.written = [name.partition(" ")[2] for name in step.manifest.written or ()]
        self._sources = list(map(source_of, self.halves.uses))
        cast = dict.fromkeys(owner_of(source) for source in self._sources if source.endswith(CAST))
        self._mixed = [name for name in cast if name in self._sources]
        self._only_cast = [name for name in cast if name not in self._mixed]
        self._mixed_uses = [at for at, source in enumerate(self._sources) if owner_of(source) in self._mixed][::-1]

    def accept(self, outputs: object, parts: Parts) -> None:
        """From now on the model is held to what it is now, and its outputs to the form of these."""
        self.outputs, self.output_texts = Skeleton(outputs, parts.tensors), parts.texts_without_sizes
        self.guards.accept()
        if self.size_checks:
            self.size_checks.expect_outputs(self.output_texts)

    def grad_outputs(self, point: Point | None) -> dict[str, Layout]:
        if not point:
            return self.halves.grad_outputs
        layouts = self.step.batch_at(point)
        return {name: layouts.get(SEED + name, layout) for name, layout in self.halves.grad_outputs.items()}

    def count_setback(self, reason: str) -> None:
        """One backward pass has cost more than eager's would have."""
        self._setbacks += 1
        if self._setbacks >= _MOST_SETBACKS:
            self.retired = reason

    def retire_for(self, differences: str) -> str:
        cause = "The model's code has changed, or the rank file is wrong for this call."
        # A GPU always has that setting by now, and a CPU does not need it.
        now = current_conditions(self.device) | {"deterministic": True}
        if changes := changed_conditions(self.step.manifest.conditions, now):
            cause += f" These conditions also differ from those of its proof: {'; '.join(changes)}."
        self.retired = f"A check found that the file differs from eager in {differences}, and kept eager's. {cause}"
        return self.retired

    def casts(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Of the weights that are used uncast too, it gives plain copies, since `sources` must make those in turn."""
        casts = dict(cached_casts({name: tensors[name] for name in self._only_cast})) if self._only_cast else {}
        for name in self._mixed:
            casts[name + CAST] = tensors[name].detach().to(getattr(torch, str(self.halves.autocast)))
        return casts

    def sources(self, tensors: Mapping[str, Tensor], batch: Tensors) -> list[Tensor]:
        """For each use, the tensor that autograd should add its gradient to."""
        tensors = {**tensors, **{ARGUMENT + name: tensor for name, tensor in batch.items()}}
        sources = list(map(tensors.__getitem__, self._sources))
        # Autograd runs later nodes first. So a node for each use, made in eager's order, gives eager's sum.
        for at in self._mixed_uses:
            weight = tensors[name := owner_of(self._sources[at])]
            sources[at] = weight.view_as(weight) if name == self._sources[at] else next(cached_casts({name: weight}))[1]
        return sources
