"""A rank file's `step`, bound to a model: it stands for forward and backward."""

import ast
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import lru_cache, partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatstep.files.manifest import Manifest
from flatstep.files.size import Point
from flatstep.files.sizes import point_text
from flatstep.training.runtime.compiled_regions import serving
from flatstep.training.runtime.ledger import Eager
from flatstep.training.runtime.plain_tensors import PlainTensors, places_in
from flatstep.training.runtime.watchlist import Watchlist
from flatstep.workloads import batches, sharding
from flatstep.workloads.workload import tied_parameters

OTHER_BATCH = "batch"
"""The kind of `Eager` for a batch that has the traced tensors' names, and is otherwise not as it was traced."""

_REQUIRES_GRAD = attrgetter("requires_grad")
_REMEMBERED_SIZES = 1024


def import_rank_file(path: Path, code: bytes | ast.Module) -> ModuleType:
    """Run `code` as a new module. Not through importlib, whose cache can serve an earlier edit."""
    module = ModuleType(f"flatstep_rank_file_{abs(hash((path, code)))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and Triton look their module up there
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    return module


def release_memory(file: ModuleType) -> None:
    """Have a file for a CPU free what it keeps between steps, since eager cannot use that. A CUDA graph stays."""
    if hasattr(file, "release") and not hasattr(file, "uncaptured_step"):
        file.release()


def add_gradient(param: Tensor, grad: Tensor) -> None:
    """`grad` is this rank's part."""
    if param.grad is None:
        param.grad = sharding.like(param, grad)
    else:
        sharding.local(param.grad).add_(grad)


class _Slot:
    """Where a module keeps one parameter or buffer. What is there may be replaced between calls."""

    def __init__(self, model: nn.Module, name: str) -> None:
        owner, _, self.key = name.rpartition(".")
        module = model.get_submodule(owner)
        self.name = name
        self.table = getattr(module, "_parameters" if self.key in module._parameters else "_buffers")
        tensor = self.table[self.key]
        self.is_sharded, self._requires_grad = sharding.is_sharded(tensor), tensor.requires_grad
        self._layout = Layout.of(sharding.local(tensor))
        self._device, self._address = tensor.device, -1

    def read(self) -> Tensor:
        """This rank's part, outside autograd. The alias is made anew only when the memory has moved."""
        if (tensor := self.table.get(self.key)) is None:
            raise FlatstepError(
                f"The model no longer has {self.name}, as happens after pruning or a parametrization, so it is "
                "not the model that was flattened. Flatten the changed model."
            )
        part = sharding.local(tensor) if self.is_sharded else tensor
        if part.data_ptr() != self._address or part.stride() != self._layout.strides:
            layout = Layout.of(part)  # fully_shard may move it for each call
            if (layout != self._layout and str(layout) != str(self._layout)) or part.device != self._device:
                raise Eager(
                    f"{self.name} was {self._layout} on {self._device} when the step was loaded, "
                    f"and is {layout} on {part.device} now."
                )
            self._address, self._alias = part.data_ptr(), part.data.as_strided(*self._layout[1:])
        if tensor.requires_grad is not self._requires_grad:
            raise Eager(f"requires_grad of {self.name} has changed since the step was loaded.")
        alias: Tensor = self._alias
        return alias


class _Unchanged:
    """A quicker way to find that the model is just as it was when it last gave these weights."""

    def __init__(self, modules: list[nn.Module], slots: list[_Slot], weights: dict[str, Tensor]) -> None:
        self.weights, self._tensors = weights, [slot.table[slot.key] for slot in slots]
        self.named = dict(zip(weights, self._tensors, strict=False))
        entries = [(slot.table, slot.key) for slot in slots]
        for module in modules:
            entries += [(vars(module), "training"), (vars(module), "_modules")]
            entries += [(module._modules, name) for name in module._modules]
        self._watchlist = Watchlist(entries, [module._modules for module in modules])
        self._facts = self._tensor_facts()

    def holds(self) -> bool:
        return self._watchlist.is_current() and self._tensor_facts() == self._facts

    def _tensor_facts(self) -> list[Any]:
        return [
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.stride, self._tensors),
            *map(_REQUIRES_GRAD, self._tensors),
        ]


def _expected_batch(manifest: Manifest, *point: tuple[str, int]) -> tuple[dict[str, Layout], dict[str, Any] | None]:
    """Its layouts at this size, and the same in the form that is quickest to compare."""
    layouts = manifest.sizes.form.at(dict(point)) if manifest.sizes and point else manifest.batch
    plain = {name: (getattr(torch, dtype), *rest, False) for name, (dtype, *rest) in layouts.items()}
    return layouts, None if manifest.batch_constants else plain


class FlatStep:
    """Reads the model's live parameters and buffers, and accumulates into `.grad`. The gate times this."""

    def __init__(
        self,
        step: Callable[..., Any],
        manifest: Manifest,
        model: nn.Module,
        groups: Mapping[str, Any],
        loss: Callable[[], object] = lambda: None,
    ) -> None:
        """`loss` gives the loss function, or what a script has put in place of `forward`. Either may hold tensors."""
        self.plain = PlainTensors(manifest.plain_tensors or (), lambda: places_in(model, loss(), bool(manifest.halves)))
        self._step, self.manifest, self.model, self.groups = step, manifest, model, dict(groups)
        self._loss_dtype = getattr(torch, manifest.loss_dtype)
        self._expected = lru_cache(_REMEMBERED_SIZES)(partial(_expected_batch, manifest))
        # Walking the modules on each call would take as long as a small model's layer.
        tensors = [*model.named_parameters(), *model.named_buffers()]
        self._slots = {name: _Slot(model, name) for name, _ in tensors}
        self._ties = [(_Slot(model, alias), self._slots[name]) for alias, name in tied_parameters(model).items()]
        eval_modules = set(manifest.eval_modules)
        self._modules = [
            (name, module, name not in eval_modules, dict(module._modules)) for name, module in model.named_modules()
        ]
        self._unchanged: _Unchanged | None = None
        self.device = next((param.device for param in model.parameters()), torch.device("cpu"))

    def require_traced_model(self) -> None:
        manifest = self.manifest

        def describe(layout: Layout, split: str | None, trainable: bool) -> str:
            # Ranks' shards may differ in size, so of a split tensor the whole is compared.
            return f"{split or layout}{', trainable' if trainable else ''}"

        trainable = manifest.params.keys() - set(manifest.frozen)
        layouts = (manifest.params | manifest.buffers).items()
        traced = {name: describe(layout, manifest.splits.get(name), name in trainable) for name, layout in layouts}
        tensors = [*self.model.named_parameters(), *self.model.named_buffers()]
        split_of = sharding.describe_placements if manifest.halves else sharding.describe_split
        given = {name: describe(Layout.of(x), split_of(x), x.requires_grad) for name, x in tensors}
        for name in traced | given:
            if traced.get(name) != given.get(name):
                what = "model, or the mesh," if manifest.splits else "model"
                raise FlatstepError(
                    f"This is not the {what} that was flattened: {name} is {given.get(name, 'missing')} "
                    f"here and {traced.get(name, 'missing')} there."
                )
        if (self.device.type == "cpu") != manifest.target.startswith("cpu"):
            raise FlatstepError(f"The model is on {self.device}, and the target is {manifest.target}.")
        if self.device.type == "cuda" and self.device.index != torch.cuda.current_device():
            raise FlatstepError(
                f"Rank files use the current GPU. Call torch.cuda.set_device({self.device.index}) first."
            )

    def __call__(self, batch: Any, loss_scale: float | Tensor = 1.0) -> Tensor:
        """Stands for `(loss * loss_scale).backward()`, and returns the unscaled loss."""
        loss, grads = self.run(self.weights(), self.conform(batch), loss_scale)
        self.accumulate(grads)
        return loss

    def accumulate(self, grads: dict[str, Tensor]) -> None:
        for name, grad in grads.items():
            slot = self._slots[name]
            add_gradient(slot.table[slot.key], grad)

    def run(
        self, weights: dict[str, Tensor], batch: dict[str, Tensor], loss_scale: float | Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and this rank's gradients. Buffers and the random state advance; `.grad` is left alone."""
        grad_loss = torch.ones((), dtype=self._loss_dtype, device=self.device)
        if isinstance(loss_scale, Tensor) or loss_scale != 1:
            grad_loss = (grad_loss * loss_scale).to(self._loss_dtype)
        match serving(self.model, self._step, weights, batch, grad_loss, self.groups):
            case Tensor() as loss, dict() as grads:
                return loss, grads
        raise TypeError("step must return the loss, a tensor, and the gradients, a dict of tensors by name")

    def running(self, step: Callable[..., Any]) -> "FlatStep":
        """Another function of the same file, on the same model."""
        other = copy(self)
        other._step = step
        return other

    def weights(self) -> dict[str, Tensor]:
        """This rank's parameters, buffers and plain tensors by name, if the model is still made as it was."""
        if self._unchanged and self._unchanged.holds():
            return self._unchanged.weights | self.plain.read()
        self._unchanged = None
        for name, module, training, children in self._modules:
            if module.training != training:
                mode, path = "train" if training else "eval", f"model.{name}".rstrip(".")
                raise Eager(f"The step was flattened with {path} in {mode} mode. Call {path}.{mode}() first.")
            if module._modules != children:
                raise Eager(f"A submodule of {name or 'the model'} has been replaced since the step was loaded.")
        weights = {name: slot.read() for name, slot in self._slots.items()}
        for alias, first in self._ties:
            if alias.table.get(alias.key) is not first.table[first.key]:
                raise Eager(f"{alias.name} is no longer tied to {first.name}.")
        slots = [*self._slots.values(), *(alias for alias, _ in self._ties)]
        if not any(slot.is_sharded for slot in slots):
            self._unchanged = _Unchanged([module for _, module, *_ in self._modules], slots, dict(weights))
        return weights | self.plain.read()

    @contextmanager
    def in_traced_modes(self) -> Iterator[None]:
        """Within this, each module is in train or in eval mode as it was when it was traced."""
        now = [(module, module.training) for _, module, *_ in self._modules]
        try:
            for _, module, training, _ in self._modules:
                module.training = training
            yield
        finally:
            for module, training in now:
                module.training = training

    def tensors(self) -> dict[str, Tensor]:
        """The parameters and buffers themselves, as autograd knows them. Call `weights` first."""
        if self._unchanged:
            return dict(self._unchanged.named)
        return {name: slot.table[slot.key] for name, slot in self._slots.items()}

    def batch_at(self, point: Point) -> dict[str, Layout]:
        return self._expected(*point.items())[0]

    def conform(self, batch: Any) -> dict[str, Tensor]:
        """The batch's tensors by name, laid out as they were traced."""
        leaves = batches.leaves(batch)
        sizes, point = self.manifest.sizes, None
        if sizes and (point := sizes.form.sizes_in(leaves)) and not sizes.serves(point):
            raise Eager(f"The step was flattened for {sizes}, not {point_text(point)}.", kind=OTHER_BATCH)
        traced, plain = self._expected(*(point or {}).items())
        if plain == {
            name: isinstance(x, Tensor) and (x.dtype, x.shape, x.stride(), x.requires_grad)
            for name, x in leaves.items()
        }:
            return leaves
        given = batches.tensors(batch)
        if given.keys() != traced.keys() or batches.constants(batch) != self.manifest.batch_constants:
            wanted = {name: str(layout) for name, layout in traced.items()} | self.manifest.batch_constants
            found = {name: str(Layout.of(tensor)) for name, tensor in given.items()} | batches.constants(batch)
            kind = OTHER_BATCH if given.keys() == traced.keys() else None
            raise Eager(f"The step was flattened for a batch of {wanted}, not {found}.", kind=kind)
        for name, tensor in given.items():
            layout = traced[name]
            if tensor.requires_grad:
                raise Eager(f"batch[{name!r}] requires grad, and the step gives gradients to the model alone.")
            if Layout.of(tensor) == layout:
                continue
            # The order in memory can decide the bits of a sum, so only integers are rearranged.
            dense = Layout.of(tensor.clone())
            if str(dense) != str(layout) and (tensor.is_floating_point() or dense[:2] != layout[:2]):
                raise Eager(f"The step was flattened for batch[{name!r}] of {layout}, not {dense}.", kind=OTHER_BATCH)
            given[name] = tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)
        return given
