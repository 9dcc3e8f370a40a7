"""Lay a workload out over the ranks with torch's own tools: tp, then checkpointing, then fsdp."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from flatten import sharding
from flatten.checkpointing import checkpointed
from flatten.errors import FlatstepError
from flatten.settings import Settings
from flatten.target import Target
from flatten.workload import Workload, tied_parameters


class Mesh:
    """This rank's place among the target's ranks."""

    def __init__(self, target: Target) -> None:
        self.target = target
        on_gpu = target.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        self.axes = {}
        if target.mesh:
            names, sizes = tuple(target.mesh), tuple(target.mesh.values())
            mesh = init_device_mesh(target.device_type, sizes, mesh_dim_names=names)
            self.axes = {name: mesh[name] for name in names}
        self.groups = {name: axis.get_group() for name, axis in self.axes.items()}
        self.data_rank = self.axes["fsdp"].get_local_rank() if "fsdp" in self.axes else 0

    def synchronize(self) -> None:
        """Return when every rank's device has finished all its work, on every stream."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        for group in self.groups.values():  # a barrier also waits for its own group's collectives
            dist.barrier(group)


def apply_tp(workload: Workload, mesh: Mesh) -> None:
    if "tp" not in mesh.axes:
        return
    if not workload.tp_plan:
        raise FlatstepError(
            f"Target {mesh.target} needs a tensor-parallel plan: a Workload's tp_plan, or an hf: model's own "
            "if that has only colwise and rowwise entries. This workload has no such plan; fsdp needs none."
        )
    # Every rank built the same weights, so each keeps its own part and nothing is sent.
    parallelize_module(workload.model, mesh.axes["tp"], dict(workload.tp_plan), src_data_rank=None)


def apply_checkpointing(workload: Workload, mode: str) -> None:
    if mode == "none":
        return
    blocks = workload.named_blocks()
    if not blocks:
        raise FlatstepError(f"ac = {mode!r} checkpoints each block, and this model has none. Name its blocks.")
    for block in blocks.values():
        # In place of a wrapper module, which would change the names of the parameters.
        block.forward = checkpointed(block.forward, mode)


def apply_fsdp(workload: Workload, mesh: Mesh, settings: Settings) -> None:
    if "fsdp" not in mesh.axes:
        return
    fsdp_units(workload)  # for its refusal, which is clearer than fully_shard's
    policy = MixedPrecisionPolicy()
    if settings.mixed_precision and settings.dtype:
        policy = MixedPrecisionPolicy(getattr(torch, settings.dtype), torch.float32, cast_forward_inputs=False)
    for unit in [*workload.named_blocks().values(), workload.model]:
        fully_shard(unit, mesh=mesh.axes["fsdp"], mp_policy=policy)


def fsdp_units(workload: Workload) -> dict[str, list[str]]:
    """The parameters that `fully_shard` packs together, in its order. The key is the unit's prefix."""
    blocks = workload.named_blocks()
    names = {param: name for name, param in workload.model.named_parameters()}

    def children_first(module: nn.Module) -> Iterator[str]:
        for child in module.children():
            if child not in blocks.values():
                yield from children_first(child)
        yield from (names[param] for param in module.parameters(recurse=False))

    units = {"": workload.model} | {f"{name}.": block for name, block in blocks.items()}
    members = {prefix: list(dict.fromkeys(children_first(unit))) for prefix, unit in units.items()}
    owners: dict[str, str] = {}
    for prefix, unit_names in members.items():
        for name in unit_names:
            if owners.setdefault(name, prefix) != prefix:
                raise FlatstepError(
                    f"fsdp cannot shard {name}, which the block {prefix[:-1]} shares with the rest of the model. "
                    "Give the Workload `blocks` that share nothing."
                )
    return members


def materialize(workload: Workload, device: torch.device) -> None:
    """Put the model on `device`. What is on the meta device gets its values here, shard by shard."""
    model = workload.model
    blank = [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]
    if not blank:
        model.to(device)
        return
    if workload.init is None:
        raise FlatstepError(f"{blank[0]} is on the meta device, so the Workload needs `init`.")
    ties = tied_parameters(model)
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))
    for alias, name in ties.items():  # leaving the meta device makes a new parameter for each module
        owner, _, key = alias.rpartition(".")
        setattr(model.get_submodule(owner), key, model.get_parameter(name))
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    with torch.no_grad():
        for name in blank:
            generator = torch.Generator(device).manual_seed(sharding.shard_seed(name, tensors[name]))
            workload.init(name, sharding.local(tensors[name]), generator)
