"""The eager step: the loss, and its backward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from flatten.config.settings import Settings
from flatten.eager import sharding
from flatten.eager.checkpointing import checkpointed
from flatten.errors import FlatstepError
from flatten.store.manifest import Manifest

Loss = Callable[[Any, Any], Tensor]
Results = tuple[Tensor, dict[str, Tensor]]


def eager_step(
    model: nn.Module,
    loss_of: Loss,
    batch: Any,
    loss_scale: float | Tensor = 1,
    backward: Callable[[Tensor], object] = Tensor.backward,
) -> Tensor:
    """Returns the unscaled loss. `backward` gets the scaled one."""
    loss = loss_of(model, batch)
    backward(loss * loss_scale if isinstance(loss_scale, Tensor) or loss_scale != 1 else loss)
    return loss.detach()


def eager_results(model: nn.Module, manifest: Manifest, loss_of: Loss, batch: Any, scale: float | Tensor) -> Results:
    """The step that a loaded one stands for: the loss and this rank's gradients. `.grad` is left as it was."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    grads: list[Tensor | None] = []
    with torch.enable_grad(), ExitStack() as stack:
        # Recomputation updates running statistics once more, so the reference must recompute too.
        for name in manifest.blocks if manifest.settings.ac != "none" else []:
            stack.enter_context(_checkpointing(model.get_submodule(name), manifest.settings))
        loss = eager_step(model, loss_of, batch, scale, lambda loss: grads.extend(_gradients(loss, [*params.values()])))
    if all(grad is None for grad in grads):
        raise FlatstepError("The workload's loss does not use the model that is passed to it.")
    found = zip(params.items(), grads, strict=True)
    return loss, {name: sharding.local_grad(param, grad) for (name, param), grad in found if grad is not None}


def _gradients(loss: Tensor, params: list[nn.Parameter]) -> list[Tensor | None]:
    if not any(map(sharding.is_sharded, params)):  # this way no hook on a parameter steps an optimizer
        return list(torch.autograd.grad(loss, params, allow_unused=True))
    held = [param.grad for param in params]  # fully_shard gives gradients only through `.grad`
    try:
        for param in params:
            param.grad = None
        loss.backward()
        return [param.grad for param in params]
    finally:
        for param, grad in zip(params, held, strict=True):
            param.grad = grad


@contextmanager
def _checkpointing(block: nn.Module, settings: Settings) -> Iterator[None]:
    own = vars(block).get("forward")
    block.forward = checkpointed(block.forward, settings)
    try:
        yield
    finally:
        del block.forward
        if own:
            block.forward = own
