"""What `load_step` gives: the gate's step, checked against eager on first use, and eager itself on an odd batch."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flatten.config.target import Target
from flatten.eager import batches, results
from flatten.eager.conditions import current_conditions
from flatten.eager.digest import Digester, rng_states
from flatten.eager.mesh import Mesh
from flatten.eager.step import Loss, Results, eager_results
from flatten.eager.torch_versions import fsdp_parameter_groups
from flatten.errors import FlatstepError, some_of
from flatten.ir.results import differing
from flatten.runtime.flat_step import FlatStep, OtherBatch
from flatten.store.manifest import Manifest, changed_conditions

_KERNELS = ("torch", "device", "cpu_capability")


class TrainingStep(FlatStep):
    """Call it in place of forward and backward."""

    def __init__(
        self, step: Callable[..., Any], manifest: Manifest, model: nn.Module, make_loss: Callable[[], Loss], check: bool
    ) -> None:
        target = Target.parse(manifest.target)
        self._sharded = [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]
        self._reshard()
        super().__init__(step, manifest, model, {})
        self.require_traced_model()
        self._peers = None
        if target.world_size > 1:
            self._groups = Mesh(target).groups
            self._peers = dist.new_group(backend="gloo")  # on the host, so that no GPU waits for an answer
        self._loss, self._check, self._has_warned = cache(make_loss), check, False
        self._checked_threads = self._calls = 0
        now = current_conditions(self.device)
        # Other kernels can give the same bits on new weights, and differ once training has made them larger.
        self._keeps_checking = self._on_any_rank(any(now[key] != manifest.conditions[key] for key in _KERNELS))

    def compute(self, batch: Any, loss_scale: float | Tensor) -> Results:
        self._reshard()
        self._require_usable()
        try:
            tensors, why = self._conform(batch), "Another rank has a batch of another shape."
        except OtherBatch as other:
            tensors, why = None, str(other)
        if self._on_any_rank(tensors is None) or tensors is None:
            if not self._has_warned:
                warnings.warn(f"{why} Such batches run eagerly.", stacklevel=3)
            self._has_warned = True
            return eager_results(self.model, self.manifest, self._loss(), batch, loss_scale)
        self._calls += 1
        is_due = self._keeps_checking and self._calls.bit_count() == 1
        if self._check and (is_due or self._checked_threads != torch.get_num_threads()):
            return self._run_checked(tensors, batch, loss_scale)
        return self._run(tensors, loss_scale)

    def _reshard(self) -> None:
        """A forward pass alone, as in evaluation, leaves `fully_shard`'s root gathered."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]
            if not all(group.reduce_grads and group.all_reduce_grads for group in fsdp_parameter_groups(module)):
                raise FlatstepError("The step reduces gradients in each call. Leave set_requires_gradient_sync on.")

    def _on_any_rank(self, is_so: bool) -> bool:
        """Ranks that took different paths would wait for each other for ever."""
        if self._peers is None:
            return is_so
        dist.all_reduce(count := torch.tensor(int(is_so), device="cpu"), group=self._peers)
        return bool(count)

    def _run_checked(self, tensors: dict[str, Tensor], batch: Any, loss_scale: float | Tensor) -> Results:
        """The files were proven under the manifest's conditions. This decides whether they hold under today's."""
        loss_of = self._loss()
        start, eager_batch = self._state(), batches.map_tensors(torch.clone, batch)  # a step may write to its batch
        loss, grads = self._run(tensors, loss_scale)
        found = self._digests(loss, grads)
        self._restore(start)
        expected = self._digests(*eager_results(self.model, self.manifest, loss_of, eager_batch, loss_scale))
        wrong = list(differing([expected], [found]))
        if self._on_any_rank(bool(wrong)):
            self._restore(start)
            changes = changed_conditions(self.manifest.conditions, current_conditions(self.device))
            conditions = f"Since the files were proven, {'; '.join(changes)}. " if changes else ""
            raise FlatstepError(
                f"The loaded step differs from eager {f'in {some_of(wrong)}' if wrong else 'on another rank'}, so "
                f"nothing was accumulated. {conditions}Has the model's code or configuration changed?"
            )
        self._checked_threads = torch.get_num_threads()
        return loss, grads

    def _digests(self, loss: Tensor, grads: dict[str, Tensor]) -> dict[str, str]:
        found = results.outputs(loss, grads) | results.buffers(self.model) | rng_states(self.device)
        digest = Digester(0, self.device)
        return {name: digest(tensor) for name, tensor in found.items()}

    def _state(self) -> tuple[list[Tensor], list[Tensor]]:
        return [buffer.clone() for buffer in self.model.buffers()], list(rng_states(self.device).values())

    def _restore(self, state: tuple[list[Tensor], list[Tensor]]) -> None:
        buffers, (cpu_rng, *device_rng) = state
        for buffer, saved in zip(self.model.buffers(), buffers, strict=True):
            buffer.data.copy_(saved)
        torch.set_rng_state(cpu_rng)
        if device_rng:
            torch.cuda.set_rng_state(device_rng[0], self.device)
