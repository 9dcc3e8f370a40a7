"""Check a loaded step against eager on the first batch that it is given.

The files were proven under the conditions in their manifest. This decides whether they still hold for
this model, this torch and this machine.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from flatten import batches
from flatten.checkpointing import checkpointed
from flatten.conditions import current_conditions
from flatten.digest import Digester, rng_states
from flatten.errors import FlatstepError, some_of
from flatten.flat_step import FlatStep
from flatten.manifest import changed_conditions
from flatten.settings import Settings


class CheckedStep(FlatStep):
    def __init__(self, *arguments: Any, loss: Callable[[Any, Any], Tensor]) -> None:
        super().__init__(*arguments)
        self._eager_loss: Callable[[Any, Any], Tensor] | None = loss

    def compute(self, batch: Any, loss_scale: float | Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        if self._eager_loss is None:
            return super().compute(batch, loss_scale)
        # The step goes first, since it is the one to refuse a batch or a mode that was not traced.
        start, eager_batch = self._state(), batches.map_tensors(torch.clone, batch)  # a step may write to its batch
        loss, grads = super().compute(batch, loss_scale)
        found = self._digests(loss, grads)
        self._restore(start)
        expected = self._digests(*self._eager(self._eager_loss, eager_batch, loss_scale))
        if wrong := [name for name in expected | found if expected.get(name) != found.get(name)]:
            self._restore(start)
            changes = changed_conditions(self.manifest.conditions, current_conditions(self.device))
            conditions = f"Since the files were proven, {'; '.join(changes)}. " if changes else ""
            raise FlatstepError(
                f"The loaded step differs from eager in {some_of(wrong)}, so nothing was accumulated. "
                f"{conditions}Has the model's code or configuration changed?"
            )
        self._eager_loss = None
        return loss, grads

    def _eager(
        self, loss_function: Callable[[Any, Any], Tensor], batch: Any, loss_scale: float | Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        params = {name: param for name, param in self.model.named_parameters() if param.requires_grad}
        with torch.enable_grad(), ExitStack() as stack:
            # Recomputation updates running statistics once more, so the reference must recompute too.
            for name in self.manifest.blocks if self.manifest.settings.ac != "none" else []:
                stack.enter_context(_checkpointing(self.model.get_submodule(name), self.manifest.settings))
            loss = loss_function(self.model, batch)
            grads = torch.autograd.grad(loss * loss_scale, list(params.values()), allow_unused=True)
        if all(grad is None for grad in grads):
            raise FlatstepError(
                "The workload's loss does not use the model that is passed to it, so it checks nothing."
            )
        return loss.detach(), {name: grad for name, grad in zip(params, grads, strict=True) if grad is not None}

    def _digests(self, loss: Tensor, grads: dict[str, Tensor]) -> dict[str, str]:
        results = {"loss": loss} | {f"gradient of {name}": grad for name, grad in grads.items()}
        results |= {f"buffer {name}": buffer for name, buffer in self.model.named_buffers()}
        digest = Digester(0, self.device)
        return {name: digest(tensor) for name, tensor in (results | rng_states(self.device)).items()}

    def _state(self) -> tuple[list[Tensor], list[Tensor]]:
        return [buffer.clone() for buffer in self.model.buffers()], list(rng_states(self.device).values())

    def _restore(self, state: tuple[list[Tensor], list[Tensor]]) -> None:
        buffers, (cpu_rng, *device_rng) = state
        for buffer, saved in zip(self.model.buffers(), buffers, strict=True):
            buffer.data.copy_(saved)
        torch.set_rng_state(cpu_rng)
        if device_rng:
            torch.cuda.set_rng_state(device_rng[0], self.device)


@contextmanager
def _checkpointing(block: torch.nn.Module, settings: Settings) -> Iterator[None]:
    own = vars(block).get("forward")
    block.forward = checkpointed(block.forward, settings)
    try:
        yield
    finally:
        del block.forward
        if own:
            block.forward = own
