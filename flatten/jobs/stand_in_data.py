"""The job that makes a copy of a recording in which no value is the user's. It loads no rank file."""

import math
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from flatstep.files.model_names import RECORDED
from flatstep.files.recording import calls_file, model_file
from flatstep.files.target import Target
from flatstep.training.attaching import snapshot
from flatstep.training.runtime.plain_tensors import places_in
from flatstep.workloads import sharding
from flatstep.workloads.mesh import Mesh
from flatstep.workloads.models.recorded import load_recording
from flatten.jobs.sandbox.sealing import seal_now

_HIDING = -1e4  # a mask that is added to scores has this or less


class StandInMaker:
    """Overwrites the weights, the buffers, the plain tensors and the batches."""

    def __init__(self, model: str, target: str, **_: Any) -> None:
        self._groups = Mesh(Target.parse(target)).groups
        seal_now(list(self._groups.values()))
        self._model, self._call, self._batches = load_recording(Path(model.removeprefix(RECORDED)), self._groups)

    def write(self, folder: str) -> None:
        model, generator = self._model, torch.Generator().manual_seed(0)
        functions = vars(model).get("forward"), *self._call.arguments.functions
        plain = [table[key] for each in functions for table, key in places_in(model, each, is_inside=True).values()]
        tensors = [torch.from_numpy(x) if isinstance(x, numpy.ndarray) else x for x in plain if _holds_numbers(x)]
        tensors += [*model.parameters(), *model.buffers(), *(x for batch in self._batches for x in batch.values())]
        tensors += [x for x in tree_leaves(self._call.ambience) if isinstance(x, Tensor)]
        overwrite(list(map(sharding.local, tensors)), generator)
        for name, value in ((model_file, model), (calls_file, self._call.as_data() | {"batches": self._batches})):
            with Path(folder, name(dist.get_rank())).open("wb") as file:
                snapshot.save(value, file, self._groups)


def overwrite(tensors: list[Tensor], generator: torch.Generator) -> None:
    """Each with its stand-in."""
    for tensor in (each.detach() for each in tensors if each.numel() and each.layout == torch.strided):
        once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        once.copy_(stand_in_for(once.cpu(), generator))


def _holds_numbers(value: Any) -> bool:
    return isinstance(value, Tensor) or value.dtype.kind in "biufc"


def stand_in_for(real: Tensor, generator: torch.Generator) -> Tensor:
    """Random values of about the same size. Masks, padding, ignored labels and positions stay as they are."""
    if real.is_complex():
        return torch.view_as_complex(stand_in_for(torch.view_as_real(real.resolve_conj()), generator))
    wide = real.double() if real.numel() < 1 << 20 else real.float()
    if ((wide == 0) | (wide <= _HIDING)).all():
        return real.clone()
    if ((wide == 0) | (wide == 1)).all():
        return real.clone() if _is_mask(wide) else (torch.rand(real.shape, generator=generator) < wide.mean()).to(real)
    if real.is_floating_point():
        finite = wide.nan_to_num(0, 0, 0)
        if finite.min() >= 0:
            return torch.rand(real.shape, generator=generator) * _power_of_two(finite.max())
        return torch.randn(real.shape, generator=generator) * _power_of_two(finite.square().mean().sqrt())
    if real.dim() and wide.min() == 0 and wide.diff().eq(1).double().mean() > 0.5:
        return real.clone()
    drawn = torch.randint(int(_power_of_two(wide.max() + 1)), real.shape, generator=generator)
    return drawn.where(wide > 0 if real.dim() > 1 else wide >= 0, real.long())


def _is_mask(bits: Tensor) -> bool:
    """Each row is padded at one end, or in a mask of attention at both. Labels and images may be bits too."""
    if bits.min() == bits.max():
        return True
    if bits.dim() < 2 or bits.shape[-1] < 3:
        return False
    return bool(bits.diff().ne(0).sum(-1).max() <= (1 if bits.dim() == 2 else 2))


def _power_of_two(number: Tensor) -> float:
    """The largest that is not above it."""
    return 2.0 ** math.floor(math.log2(number)) if number > 0 else 1.0
