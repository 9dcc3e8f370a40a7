"""A Hugging Face model's own plan for tensor parallelism, in torch's styles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, SequenceParallel

from flatstep.errors import FlatstepError


class _UnevenRowwise(RowwiseParallel):
    """torch takes every rank's input for as wide as this rank's."""

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        def as_shard(_: nn.Module, args: Any) -> Any:
            shape = torch.Size([*args[0].shape[:-1], module.in_features])
            strides = tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))
            return DTensor.from_local(args[0], device_mesh, [Shard(-1)], shape=shape, stride=strides)

        if module.in_features % device_mesh.size():
            module.register_forward_pre_hook(as_shard)
        return super()._apply(module, device_mesh)


_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise": _UnevenRowwise,
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
    # A norm that sees only this rank's heads: its weight is whole, and its gradient a sum over the ranks.
    "replicated_with_grad_allreduce": lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
}


def tp_plan(model: Any) -> dict[str, ParallelStyle]:
    plan: dict[str, str] = model.tp_plan or {}
    if not model.config.get_text_config().base_model_tp_plan:
        raise FlatstepError(f"{model.config.model_type} has no tensor-parallel plan of its own. fsdp and dp need none.")
    if unknown := sorted({*plan.values()} - {*_STYLES, "replicate"}):
        raise FlatstepError(
            f"The tensor-parallel plan of {model.config.model_type} uses {', '.join(unknown)}, which torch has no "
            "style for. Use fsdp, or give a Workload your own tp_plan."
        )
    return {path: _STYLES[style]() for path, style in plan.items() if style in _STYLES}
