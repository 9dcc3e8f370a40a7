"""Run a rank file in place of a model's forward and backward."""

import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from flatten import batches, sharding
from flatten.conditions import current_conditions
from flatten.errors import FlatstepError
from flatten.manifest import Layout, Manifest, changed_conditions
from flatten.models.spec import locate_model
from flatten.rank_files import manifest_name, rank_file_name
from flatten.stored import StoredWorkload
from flatten.workload import Workload


def load_step(
    target: str, model: nn.Module, *, root: str | Path = ".", name: str | None = None
) -> "FlatStep":
    """The target's optimized step, bound to `model`.

    >>> step = load_step("cpu", model)
    >>> loss = step(batch)  # loss = loss_fn(model, batch); loss.backward()
    """
    stored = StoredWorkload.select(target, root=root, name=name)
    if stored.target.world_size > 1:
        raise FlatstepError(f"load_step runs targets of one rank; {target} has {stored.target.world_size}.")
    file = stored.optimized / rank_file_name(stored.name, 0)
    if not file.exists():
        raise FlatstepError(f"There is no {file}. Make it with: python -m flatten --target {target}")
    manifest = Manifest.read(stored.optimized / manifest_name(stored.name))
    step = FlatStep(import_rank_file(file, file.read_bytes()).step, manifest, model, groups={})
    step.require_traced_model()
    if changes := changed_conditions(manifest.conditions, current_conditions(step.device)):
        warnings.warn(f"{stored} was proven under other conditions: {'; '.join(changes)}.", stacklevel=2)
    return step


def load_workload(target: str, *, root: str | Path = ".", name: str | None = None) -> Workload:
    """The target's workload on the CPU, whole and unwrapped: its model, `batch` and `loss`."""
    from flatten.models.build import build_workload
    from flatten.parallel import materialize

    stored = StoredWorkload.select(target, root=root, name=name)
    workload = build_workload(locate_model(stored.settings.model, stored.root, tp=1), stored.settings)
    materialize(workload, torch.device("cpu"))
    return workload


def import_rank_file(path: Path, code: bytes) -> ModuleType:
    """Run `code` as a new module. Not through importlib, whose cache can serve an earlier edit."""
    module = ModuleType(f"flatstep_rank_file_{abs(hash((path, code)))}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and Triton look their module up there
    exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    return module


class FlatStep:
    """Reads the model's live parameters and buffers, and accumulates into `.grad`. The gate times this."""

    def __init__(
        self, step: Callable[..., Any], manifest: Manifest, model: nn.Module, groups: Mapping[str, Any]
    ) -> None:
        self._step, self._manifest, self._model, self._groups = step, manifest, model, dict(groups)
        self._loss_dtype = getattr(torch, manifest.loss_dtype)
        self._slots = []  # walking the modules on each call would cost more than a small model's layer
        self._layouts = {}
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            owner, _, key = name.rpartition(".")
            module, part = model.get_submodule(owner), sharding.local(tensor)
            self._slots.append(
                (name, module._parameters if key in module._parameters else module._buffers, key)
            )
            self._layouts[name] = (part.dtype, part.shape, part.stride(), tensor.requires_grad)
        self.device = next((param.device for param in model.parameters()), torch.device("cpu"))

    def require_traced_model(self) -> None:
        manifest = self._manifest

        def describe(layout: Layout, trainable: bool) -> str:
            return f"{layout}, trainable" if trainable else str(layout)

        traced = {
            name: describe(layout, name not in manifest.frozen) for name, layout in manifest.params.items()
        }
        traced |= {name: describe(layout, False) for name, layout in manifest.buffers.items()}
        tensors = [*self._model.named_parameters(), *self._model.named_buffers()]
        given = {name: describe(Layout.of(tensor), tensor.requires_grad) for name, tensor in tensors}
        for name in traced | given:
            if traced.get(name) != given.get(name):
                raise FlatstepError(
                    f"This is not the model that was flattened: {name} is {given.get(name, 'missing')} "
                    f"here and {traced.get(name, 'missing')} there."
                )
        if (self.device.type == "cpu") != manifest.target.startswith("cpu"):
            raise FlatstepError(f"The model is on {self.device}, and the target is {manifest.target}.")

    def __call__(self, batch: Any, loss_scale: float | Tensor = 1.0) -> Tensor:
        """Stands for `(loss * loss_scale).backward()`, and returns the unscaled loss."""
        if self._model.training != self._manifest.training:
            mode = "train" if self._manifest.training else "eval"
            raise FlatstepError(f"The step was flattened in {mode} mode. Call model.{mode}() first.")
        if torch.is_autocast_enabled(self.device.type):
            raise FlatstepError("Call the step outside autocast: its casts were fixed when it was flattened.")
        live: dict[str, Any] = {name: slot[key] for name, slot, key in self._slots}
        weights = {name: sharding.local(tensor).data for name, tensor in live.items()}
        for name, weight in weights.items():
            if (weight.dtype, weight.shape, weight.stride(), live[name].requires_grad) != self._layouts[name]:
                raise FlatstepError(
                    f"{name} has changed its layout or requires_grad since the step was loaded."
                )
        grad_loss = torch.ones((), dtype=self._loss_dtype, device=self.device)
        if isinstance(loss_scale, Tensor) or loss_scale != 1:
            grad_loss = (grad_loss * loss_scale).to(self._loss_dtype)

        loss: Tensor
        loss, grads = self._step(weights, self._conform(batch), grad_loss, self._groups)

        for name, grad in grads.items():
            param = live[name]
            if param.grad is None:
                param.grad = sharding.like(param, grad)
            else:
                sharding.local(param.grad).add_(grad)
        return loss

    def _conform(self, batch: Any) -> dict[str, Tensor]:
        """The batch's tensors by name, laid out as they were traced."""
        traced, given = self._manifest.batch, batches.tensors(batch)
        if given.keys() != traced.keys() or batches.constants(batch) != self._manifest.batch_constants:
            wanted = {name: str(layout) for name, layout in traced.items()} | self._manifest.batch_constants
            found = {name: str(Layout.of(tensor)) for name, tensor in given.items()} | batches.constants(
                batch
            )
            raise FlatstepError(f"The step was flattened for a batch of {wanted}, not {found}.")
        for name, tensor in given.items():
            layout = traced[name]
            if Layout.of(tensor) == layout:
                continue
            # The order in memory can decide the bits of a sum, so only integers are rearranged.
            dense = Layout.of(tensor.clone())
            if str(dense) != str(layout) and (tensor.is_floating_point() or dense[:2] != layout[:2]):
                raise FlatstepError(f"The step was flattened for batch[{name!r}] of {layout}, not {dense}.")
            given[name] = tensor.new_empty_strided(layout.shape, layout.strides).copy_(tensor)
        return given
