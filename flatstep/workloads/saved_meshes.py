"""Process groups, meshes and DTensors in a recording. Each is saved by its axes, and loads on the workers' own mesh.

Recordings hold the names of `group_along`, `mesh_along` and `spread_tensor`, so those must stay here.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from flatstep.workloads import sharding

Axis = str | int
"""An axis of the target. A number is the size of a group that the model holds and makes no collective on."""

_groups: ContextVar[Mapping[str, Any]] = ContextVar("groups")


@contextmanager
def on_axes(groups: Mapping[str, Any]) -> Iterator[None]:
    """What is saved or loaded in here has these process groups as its axes."""
    token = _groups.set(groups)
    try:
        yield
    finally:
        _groups.reset(token)


def reduced(value: Any) -> tuple[Any, ...] | None:
    """As `__reduce__` would give it. None for all else."""
    if isinstance(value, dist.ProcessGroup):
        return group_along, (_axis_of(value),)
    if isinstance(value, DeviceMesh):
        return mesh_along, (value.device_type, tuple(map(_axis_of, value.get_all_groups())), value.mesh_dim_names)
    if isinstance(value, Tensor) and sharding.is_sharded(value):
        parts = sharding.local(value).detach(), sharding.spec_of(value)
        return spread_tensor, (*parts, value.requires_grad, isinstance(value, nn.Parameter))
    if (tensors := sys.modules.get("torch.distributed.tensor._dtensor_spec")) and type(value) is tensors.DTensorSpec:
        return type(value), (value.mesh, value.placements, value.tensor_meta)  # without the hash that it keeps
    return None


def group_along(axis: Axis) -> Any:
    return _groups.get()[axis] if isinstance(axis, str) else _idle_group(axis, dist.group.WORLD)


def mesh_along(device_type: str, axes: Sequence[Axis], names: tuple[str, ...] | None) -> DeviceMesh:
    groups, ranks = list(map(group_along, axes)), torch.tensor(own := dist.get_rank())
    for group in groups:
        ranks = ranks[..., None] + torch.tensor(dist.get_process_group_ranks(group)) - own
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device_type, mesh_dim_names=names)
    names = names or tuple(f"dim_{number}" for number in range(len(groups)))
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=names)


def spread_tensor(part: Tensor, spec: Any, requires_grad: bool, is_parameter: bool) -> Tensor:
    whole = sharding.spread(part, spec)
    return nn.Parameter(whole, requires_grad) if is_parameter else whole.requires_grad_(requires_grad)


def _axis_of(group: Any) -> Axis:
    ranks = dist.get_process_group_ranks(group)
    same = (axis for axis, each in _groups.get().items() if dist.get_process_group_ranks(each) == ranks)
    return next(same, len(ranks))


@cache
def _idle_group(size: int, world: Any) -> Any:
    """Its collectives do nothing, and a trace refuses them. This rank is its first, and the others do not exist."""
    group: Any = dist.ProcessGroup(dist.HashStore(), 0, size)
    kind, backend = dist.ProcessGroup.BackendType.CUSTOM, torch._C._distributed_c10d.FakeProcessGroup
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend._create_internal(0, size))
    group._set_group_name(f"idle_{size}")
    dist.distributed_c10d._register_process_group(group.group_name, group)
    dist.distributed_c10d._world.pg_group_ranks[group] = {world.rank() + n * world.size(): n for n in range(size)}
    return group
