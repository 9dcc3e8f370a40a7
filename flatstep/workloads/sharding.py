"""One rank's part of a tensor. All use of DTensor's private attributes is here."""

import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch

Spec = Any
"""How a DTensor is laid out over its mesh. That of a plain tensor is None."""


def is_sharded(tensor: torch.Tensor) -> bool:
    # By attribute, so that a step on one rank need not import torch.distributed.tensor.
    return hasattr(tensor, "_local_tensor")


def is_awaited(tensor: torch.Tensor) -> bool:
    """Whether it is the result of a collective that torch waits for at its first use."""
    return hasattr(tensor, "trigger_wait")


def local(tensor: Any) -> torch.Tensor:
    """The plain tensor that this rank holds."""
    part: Any = getattr(tensor, "_local_tensor", tensor)
    plain: torch.Tensor = part.trigger_wait() if is_awaited(part) else part
    return plain


def locals_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: local(tensor) for name, tensor in tensors.items()}


def spec_of(tensor: Any) -> Spec:
    return tensor._spec if is_sharded(tensor) else None


def specs_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, Spec]:
    """Of those that are DTensors."""
    return {name: spec_of(tensor) for name, tensor in tensors.items() if is_sharded(tensor)}


def spread(part: torch.Tensor, spec: Spec) -> torch.Tensor:
    """The tensor of which this rank holds `part`. It is outside autograd, unless it is plain."""
    if spec is None:
        return part
    from torch.distributed.tensor import DTensor

    return DTensor(part, spec, requires_grad=False)


def axes(tensor: Any) -> tuple[str, ...]:
    return tuple(tensor.device_mesh.mesh_dim_names) if is_sharded(tensor) else ()


def describe_split(tensor: Any) -> str | None:
    """The same on every rank, and whatever the mesh's axes are called. None for a plain tensor."""
    if not is_sharded(tensor):
        return None
    ranks, ways = tensor.device_mesh.mesh, []
    for axis, placement in enumerate(tensor.placements):
        if (count := ranks.shape[axis]) > 1:
            way = "replicated" if placement.is_replicate() else f"split in dim {getattr(placement, 'dim', '?')}"
            ways.append(f"{way} over {count} ranks {int(ranks.diff(dim=axis).flatten()[0])} apart")
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} {' and '.join(ways)}"


def describe_placements(tensor: Any) -> str | None:
    """The same for a recorded model, whose ranks may lie elsewhere in the script than among the workers."""
    if not is_sharded(tensor):
        return None
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)} {_ways(tensor._spec)}"


@lru_cache(maxsize=1024)
def _ways(spec: Spec) -> str:
    pairs = zip(spec.placements, spec.mesh.shape, strict=True)
    return " and ".join(f"{placement!r} over {count} ranks" for placement, count in pairs)


def own_part(param: Any, whole: torch.Tensor) -> torch.Tensor:
    """This rank's part of `whole`, split as `param` is."""
    if not is_sharded(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None))


def like(param: Any, part: torch.Tensor) -> torch.Tensor:
    """`part` as this rank's part of a tensor that is laid out over the mesh as `param` is."""
    return spread(part, spec_of(param))


def local_grad(param: Any, grad: Any) -> torch.Tensor:
    """This rank's part of `grad`, split as `param` is. Under tp, autograd may leave it split otherwise."""
    if is_sharded(param) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return local(grad)


def shard_seed(name: str, tensor: Any) -> int:
    """A number that is equal on just the ranks that hold the same values of this tensor."""
    place = []
    if is_sharded(tensor):
        coordinates = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
        place = [index for index, placement in coordinates if not placement.is_replicate()]
    return zlib.crc32(f"{name}{place}".encode())
