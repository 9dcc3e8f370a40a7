"""The eager step that a loaded one stands for, on the user's own model."""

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


def eager_results(model: nn.Module, manifest: Manifest, loss_of: Loss, batch: Any, scale: float | Tensor) -> Results:
    """The loss and this rank's gradients. `.grad` is left as it was."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    with torch.enable_grad(), ExitStack() as stack:
        # Recomputation updates running statistics once more, so the reference must recompute too.
        for name in manifest.blocks if manifest.settings.ac != "none" else []:
            stack.enter_context(_checkpointing(model.get_submodule(name), manifest.settings))
        loss = loss_of(model, batch)
        if any(map(sharding.is_sharded, params.values())):
            grads = _through_backward(loss * scale, list(params.values()))
        else:  # this way no hook on a parameter steps an optimizer
            grads = list(torch.autograd.grad(loss * scale, list(params.values()), allow_unused=True))
    if all(grad is None for grad in grads):
        raise FlatstepError("The workload's loss does not use the model that is passed to it.")
    found = zip(params.items(), grads, strict=True)
    return loss.detach(), {name: sharding.local_grad(param, grad) for (name, param), grad in found if grad is not None}


def _through_backward(loss: Tensor, params: list[nn.Parameter]) -> list[Tensor | None]:
    """`fully_shard` gives gradients only through `.grad`."""
    held = [param.grad for param in params]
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
