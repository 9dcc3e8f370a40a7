"""New weights, a new batch and a new loss scale for every call, all from one seed."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch

from flatstep.files.size import Point
from flatstep.files.sizes import Mask
from flatstep.workloads import batches, sharding
from flatstep.workloads.mesh import Mesh
from flatstep.workloads.recorded import Recorded
from flatstep.workloads.resizing import set_mask
from flatstep.workloads.workload import Workload
from flatten.ir.stresses import LOSS_SCALES, SCALES, Aim, Part
from flatten.jobs import rare_values
from flatten.jobs.allocator import on_huge_pages
from flatten.jobs.drawn_update import DrawnUpdate

_NOISE = 0.05  # of a tensor's root mean square
_RMS_OF_ZEROS = 0.02  # so that biases and adapters that start at zero move too


class Inputs:
    """Ranks share what they share in training: tp peers a batch, and replicas their weights."""

    def __init__(self, workload: Workload, mesh: Mesh, skipped: tuple[str, ...] = ()) -> None:
        """The weights of the `skipped` layers are left alone."""
        self._workload, self._mesh = workload, mesh
        model = workload.model
        self.params = {name: param for name, param in model.named_parameters() if not name.startswith(skipped)}
        self._persistent = set(model.state_dict())
        tensors = {**self.params, **dict(model.named_buffers())}
        self._base = {name: _copy(sharding.local(tensor).detach()) for name, tensor in tensors.items()}
        self._seeds = {name: sharding.shard_seed(name, tensor) for name, tensor in tensors.items()}
        self._amplitudes = {
            name: _NOISE * (_root_mean_square(base) or _RMS_OF_ZEROS)
            for name, base in self._base.items()
            if name in self.params and base.is_floating_point()
        }
        self._generator = torch.Generator(mesh.device)
        update = workload.update if isinstance(workload, Recorded) else None
        if update and mesh.device.type == "cpu":  # a CUDA kernel is launched for a fixed number of elements
            update = update.shrunk(skipped)
        self.optimizer = DrawnUpdate(update, mesh.device) if update else None

    @property
    def own_bytes(self) -> int:
        """The memory that is held here and that training would not need."""
        return sum(base.nbytes for base in self._base.values()) + (self.optimizer.own_bytes if self.optimizer else 0)

    def draw(
        self, seed: int, stress: str, keep_buffers: bool, aims: Sequence[Aim], part: Part, **form: Any
    ) -> tuple[Any, float]:
        """Set the model's weights, buffers and random state, and return a batch and a loss scale.

        `form` is for `draw_batch`.
        """
        if self.optimizer and part != "model":
            self.optimizer.draw(seed, stress)
        chance = random.Random(seed)
        spoilt = chance.choice(list(self._amplitudes)) if stress in ("nonfinite", "infinite") else None
        whole_columns, sign = chance.random() < 0.5, chance.choice([1, -1])
        aimed = {aim.tensor for aim in aims}
        for name, param in () if part == "update" else self.params.items():
            param.grad = None
            if stress == "moved":
                sharding.local(param).data = sharding.local(param).data.clone()
            # Through .data, as a fused optimizer writes: neither address nor version counter tells.
            weight = sharding.local(param).data
            if name in self._amplitudes and weight.numel():
                self._perturb(name, weight, seed)
                if stress in SCALES:
                    weight.mul_(float(SCALES[stress]))
                elif stress == "initial":
                    weight.copy_(self._base[name])
                elif stress == "zeros":
                    rare_values.put_zeros(weight, random.Random(seed ^ self._seeds[name]))
                elif stress == "idle" and name in aimed:
                    weight.zero_()
                elif stress == "vast-head" and name in aimed:
                    weight.mul_(1e33)
                elif stress == "early-nan" and name in aimed:
                    rare_values.spoil(weight, math.nan, math.nan, whole_columns=True)
                elif stress == "nonfinite" and name == spoilt:
                    rare_values.spoil(weight, math.inf, math.nan, whole_columns)
                elif name == spoilt:
                    rare_values.spoil(weight, sign * math.inf, sign * math.inf, whole_columns)
        for name, buffer in [] if keep_buffers else self._workload.model.named_buffers():
            buffer.data.copy_(self._base[name])
            if name in self._persistent and buffer.is_floating_point():
                buffer.data.mul_(chance.uniform(1 - _NOISE, 1 + _NOISE))  # zeros and signs stay
        loss_scale = chance.choice([1.0, chance.uniform(0.1, 2)])
        batch = draw_batch(self._workload, self._mesh, seed, **form)
        rare_values.stress_batch(batches.tensors(batch), stress, aims, seed + self._mesh.data_rank)
        return batch, float(LOSS_SCALES.get(stress, loss_scale))

    def _perturb(self, name: str, weight: torch.Tensor, seed: int) -> None:
        """Add an outer product of noise. It moves every element, at the speed of a copy."""
        self._generator.manual_seed(seed ^ self._seeds[name])
        rows, columns = (
            weight.new_empty(shape).normal_(generator=self._generator)
            for shape in ((*weight.shape[:-1], 1)[: weight.dim()], weight.shape[-1:])
        )
        torch.addcmul(self._base[name], rows, columns, value=self._amplitudes[name], out=weight)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return on_huge_pages(torch.empty_like(tensor)).copy_(tensor)


def _root_mean_square(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))) / math.sqrt(
        tensor.numel() or 1
    )


def draw_batch(workload: Workload, mesh: Mesh, seed: int, sizes: Point | None = None, mask: Mask | None = None) -> Any:
    """This data-parallel rank's batch, on the device. Also seeds the generators that dropout uses."""
    seed += 2 * mesh.data_rank
    random.seed(seed)  # a batch function may well use these two
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed + 1)
    if mesh.device.type == "cuda":
        torch.cuda.manual_seed(seed + 1)
    batch = workload.batch(torch.Generator().manual_seed(seed), **sizes or {})
    # A copy, because a workload may hand out the same tensor twice and a step may write to it.
    if not isinstance(workload, Recorded):  # its batch is new and on the device, and a copy would lose odd strides
        batch = batches.map_tensors(lambda tensor: tensor.to(mesh.device, copy=True), batch)
    if mask:
        set_mask(batches.tensors(batch)[mask[0]], mask[1])
    return batch
