"""The eager step: the loss, and its backward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest
from flatstep.files.settings import Settings
from flatstep.workloads import sharding
from flatstep.workloads.checkpointing import checkpointed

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


def as_flattened(model: nn.Module, manifest: Manifest, loss_of: Loss, batch: Any, scale: float | Tensor) -> Tensor:
    """The eager step that a loaded one stands for."""
    device_type = next(model.parameters()).device.type

    def backward(loss: Tensor) -> None:
        with torch.autocast(device_type, enabled=False):  # a script's autocast is meant for the forward pass
            loss.backward()

    with torch.enable_grad(), ExitStack() as stack:
        # Recomputation updates running statistics once more, so the reference must recompute too.
        for name in manifest.blocks if manifest.settings.ac != "none" else []:
            stack.enter_context(_checkpointing(model.get_submodule(name), manifest.settings))
        return eager_step(model, loss_of, batch, scale, backward)


def eager_results(model: nn.Module, step: Callable[[], Tensor]) -> Results:
    """The loss of an eager `step`, and this rank's gradients from it alone. `.grad` is left as it was."""
    held = {name: (param, param.grad) for name, param in model.named_parameters()}
    try:
        for param, _ in held.values():
            param.grad = None
        loss = step()
        grads = {name: sharding.local_grad(x, x.grad) for name, (x, _) in held.items() if x.grad is not None}
    finally:
        for param, grad in held.values():
            param.grad = grad
    if not grads:
        raise FlatstepError("The workload's loss does not use the model that is passed to it.")
    return loss, grads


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
