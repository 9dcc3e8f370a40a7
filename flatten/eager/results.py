"""What must be equal: what a step returns and what it could have touched, by name. The random state counts too."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from flatten.eager import batches, sharding
from flatten.ir.results import LOSS, gradient_of


def outputs(loss: Tensor, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {LOSS: loss} | {gradient_of(name): grad for name, grad in grads.items()}


def inputs(params: Mapping[str, Tensor], model: nn.Module, batch: Any) -> dict[str, Tensor]:
    found = {f"parameter {name}": sharding.local(param).data for name, param in params.items()}
    return found | buffers(model) | {f"batch {name}": tensor for name, tensor in batches.tensors(batch).items()}


def buffers(model: nn.Module) -> dict[str, Tensor]:
    return {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
