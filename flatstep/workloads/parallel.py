"""Lay a workload out over the ranks with torch's own tools: tp and ep, then checkpointing, then fsdp and dp."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module

from flatstep.errors import FlatstepError
from flatstep.files.settings import Settings
from flatstep.workloads import sharding
from flatstep.workloads.checkpointing import checkpointed
from flatstep.workloads.mesh import Mesh
from flatstep.workloads.workload import Workload, set_parameter, tied_parameters


def apply_plans(workload: Workload, mesh: Mesh) -> None:
    model, ties = workload.model, tied_parameters(workload.model)
    for axis, kind, plan in (("tp", "tensor", workload.tp_plan), ("ep", "expert", workload.ep_plan)):
        if axis not in mesh.axes:
            continue
        if not plan:
            raise FlatstepError(
                f"Target {mesh.target} needs a plan for {kind} parallelism, and this workload has no {axis}_plan. "
                "fsdp and dp need none."
            )
        # Every rank built the same weights, so each keeps its own part and nothing is sent.
        parallelize_module(model, mesh.axes[axis], dict(plan), src_data_rank=None)
    for alias, name in ties.items():  # a plan gives each module a parameter of its own
        first = model.get_parameter(name)
        if getattr(first, "placements", None) != getattr(model.get_parameter(alias), "placements", None):
            raise FlatstepError(f"{alias} is tied to {name}, so the plan must split both alike, or neither.")
        set_parameter(model, alias, first)


def apply_checkpointing(workload: Workload, settings: Settings) -> None:
    if settings.ac == "none":
        return
    blocks = workload.named_blocks()
    if not blocks:
        raise FlatstepError(f"ac = {settings.ac!r} checkpoints each block, and this model has none. Name its blocks.")
    for block in blocks.values():
        # In place of a wrapper module, which would change the names of the parameters.
        block.forward = checkpointed(block.forward, settings)


def apply_data_parallel(workload: Workload, mesh: Mesh, settings: Settings) -> None:
    if mesh.dense is None:
        return
    units(workload, mesh)  # raises a clearer error than fully_shard would
    policy = MixedPrecisionPolicy()
    if settings.mixed_precision and settings.dtype:
        policy = MixedPrecisionPolicy(getattr(torch, settings.dtype), torch.float32, cast_forward_inputs=False)
    for module in expert_modules(workload, mesh).values():
        unit = fully_shard(module, mesh=mesh.sparse, mp_policy=policy)
        # An expert's gradient is already a sum over the ep ranks' batches.
        unit.set_gradient_divide_factor(mesh.target.data_ranks)
        # gloo cannot scale while it sums. With one shard nothing is summed, and this would divide twice.
        unit.set_force_sum_reduction_for_comms("efsdp" in mesh.axes)
    for module in [*workload.named_blocks().values(), workload.model]:
        fully_shard(module, mesh=mesh.dense, mp_policy=policy)


def keep_gradient_unrounded(gathered: torch.Tensor) -> None:
    """Do to a parameter that has been cast for mixed precision what `fully_shard` does from torch 2.15 on.

    A gradient that autograd makes in float32, as a norm's, is then no longer rounded to the parameter's dtype.
    One that tp may yet have to sum is widened first.
    """
    if torch.__version__ >= "2.15":
        is_replicated = any(placement.is_replicate() for placement in getattr(gathered, "placements", ()))
        gathered.grad_dtype = torch.float32 if is_replicated else None


def expert_modules(workload: Workload, mesh: Mesh) -> dict[str, nn.Module]:
    """The modules whose parameters the ep plan has split."""
    return {
        name: module
        for name, module in workload.model.named_modules()
        if "ep" in mesh.axes and any("ep" in sharding.axes(param) for param in module.parameters(recurse=False))
    }


def units(workload: Workload, mesh: Mesh) -> dict[str, list[str]]:
    """The parameters that `fully_shard` packs together, in its order. The key is the unit's prefix."""
    inner = workload.named_blocks() | expert_modules(workload, mesh)
    borders = set(inner.values())
    names = {param: name for name, param in workload.model.named_parameters()}

    def children_first(module: nn.Module) -> Iterator[str]:
        for child in module.children():
            if child not in borders:
                yield from children_first(child)
        yield from (names[param] for param in module.parameters(recurse=False))

    modules = {"": workload.model} | {f"{name}.": module for name, module in inner.items()}
    members = {prefix: list(dict.fromkeys(children_first(module))) for prefix, module in modules.items()}
    owners: dict[str, str] = {}
    for prefix, unit_names in members.items():
        for name in unit_names:
            if owners.setdefault(name, prefix) != prefix:
                raise FlatstepError(
                    f"fully_shard cannot take {name}, which the block {prefix[:-1]} shares with the rest of the "
                    "model. Give the Workload `blocks` that share nothing."
                )
    return members
