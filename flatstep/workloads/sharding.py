"""One rank's part of a tensor. All use of DTensor's private attributes is here."""

import zlib
from typing import Any

import torch


def is_sharded(tensor: torch.Tensor) -> bool:
    # By attribute, so that a step on one rank need not import torch.distributed.tensor.
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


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


def own_part(param: Any, whole: torch.Tensor) -> torch.Tensor:
    """This rank's part of `whole`, split as `param` is."""
    if not is_sharded(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None))


def like(param: Any, part: torch.Tensor) -> torch.Tensor:
    """`part` as this rank's part of a tensor that is laid out over the mesh as `param` is."""
    if not is_sharded(param):
        return part
    whole: torch.Tensor = type(param)(part, param._spec, requires_grad=False)
    return whole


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
