"""This rank's place among the target's ranks."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from flatstep.files.target import Target


class Mesh:
    """This rank's device, and its process group along each axis."""

    def __init__(self, target: Target) -> None:
        self.target = target
        on_gpu = target.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self.axes: dict[str, DeviceMesh] = {}
        self.dense = self._lay_out(target.mesh, "dp", "fsdp") if target.mesh else None
        """What `fully_shard` takes for all but the experts."""
        self.sparse = self._lay_out(target.expert_mesh, "edp", "efsdp") if target.expert_mesh else None
        self.groups = {name: axis.get_group() for name, axis in self.axes.items()}
        self.data_rank = dist.get_rank() // (target.cp * target.tp)

    def synchronize(self) -> None:
        """Return when every rank's device has finished all its work, on every stream."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        for group in self.groups.values():  # a barrier also waits for its own group's collectives
            dist.barrier(group)

    def _lay_out(self, degrees: dict[str, int], replicas: str, shards: str) -> DeviceMesh | None:
        """Add the axes. Replicas alone are `fully_shard` on an axis of shards that has one rank."""
        data_axes = {name: degrees.get(name, 1) for name in (replicas, shards) if name in (*degrees, shards)}
        sizes = (data_axes if self.target.data_ranks > 1 else {}) | degrees
        mesh = init_device_mesh(self.target.device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self.axes |= {name: mesh[name] for name in degrees if name not in self.axes}
        return mesh[tuple(data_axes)] if self.target.data_ranks > 1 else None
