"""What must be equal: what a step returns and what it could have touched, by name. The random state counts too."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from flatstep.files.results import LOSS, gradient_of, input_named
from flatstep.workloads import batches, sharding


def outputs(loss: Tensor, grads: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {LOSS: loss} | {gradient_of(name): grad for name, grad in grads.items()}


def inputs(params: Mapping[str, Tensor], model: nn.Module, batch: Any) -> dict[str, Tensor]:
    parts = {name: sharding.local(param).data for name, param in params.items()}
    return named(parts, dict(model.named_buffers()), batches.tensors(batch))


def named(
    params: Mapping[str, Tensor], buffers: Mapping[str, Tensor], batch: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    kinds = {"parameter": params, "buffer": buffers, "batch": batch}
    return {input_named(kind, name): tensor for kind, tensors in kinds.items() for name, tensor in tensors.items()}
