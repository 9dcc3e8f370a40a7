"""Step through a file that has two halves, and see what passes between them."""

import ast
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from flatstep.files.manifest import Manifest
from flatstep.files.results import OUTPUT, gradient_of
from flatstep.files.uses import ARGUMENT, SEED
from flatstep.training.runtime.pausing import in_pieces
from flatstep.training.runtime.skipping import can_skip
from flatstep.workloads.digest import rng_states, set_rng_states

Tensors = dict[str, Tensor]


class WatchedHalves:
    """Stands for the file's `step`, and puts the outputs and the arguments' gradients into `found`."""

    def __init__(
        self, file: ModuleType, manifest: Manifest, found: dict[str, Tensor | None], code: Callable[[], ast.Module]
    ) -> None:
        """`code` parses the file."""
        assert manifest.halves
        self._file, self._code, self._can_skip = file, code, can_skip(file, manifest)
        self._halves, self._found, self._step = manifest.halves, found, file.step
        self.may_skip = True
        """Whether the next step may leave rows out, if the file can."""
        self._forward, self._backward = file.forward, file.backward
        vars(file).update(forward=self._noted_forward, backward=self._disturbed_backward)
        self.other_call: tuple[Tensors, Callable[[], Callable[[], None]]] | None = None
        """With this, the step is disturbed as a script may do. It is a second batch, and a function that saves the
        state that a call changes and returns how to put that back."""

    def __call__(self, *inputs: Any) -> tuple[Tensor, Tensors]:
        if self._can_skip and self.may_skip:
            random_states = rng_states(device := inputs[2].device)
            with suppress(OverflowError):
                return self._step_with({"may_skip": True}, inputs)
            set_rng_states(random_states, device)
        return self._step_with({}, inputs)

    def _step_with(self, flags: dict[str, bool], inputs: tuple[Any, ...]) -> tuple[Tensor, Tensors]:
        self._flags = flags
        self._found.clear()
        loss, grads = self._step(*inputs)
        for name in [name for name in grads if name.startswith(ARGUMENT)]:
            self._found[gradient_of(name)] = grads.pop(name)
        return loss, grads

    def _noted_forward(self, weights: Tensors, batch: Tensors, *groups: Any) -> tuple[Tensors, Any]:
        outputs, saved = self._forward(weights, _arguments(batch), *groups, **self._flags)
        for name, output in outputs.items():
            if output is not None or (self._flags and name not in self._halves.grad_outputs):
                self._found[OUTPUT + name] = output
        return outputs, saved

    def _disturbed_backward(self, weights: Tensors, batch: Tensors, saved: Any, seeds: Tensors, *groups: Any) -> Any:
        batch = _arguments(batch)
        if not self.other_call:
            return self._backward(weights, batch, saved, seeds, *groups)
        other, keep_state = self.other_call
        self._overwrite_outputs()
        other_seeds = {name: other.get(SEED + name, seed * 3) for name, seed in seeds.items()}
        put_back = keep_state()
        other_saved = self._forward(weights, _arguments(other), *groups, **self._flags)[1]
        self._backward(weights, batch, dict(saved), other_seeds, *groups)  # as under retain_graph
        put_back()
        grads = self._backward_as_in_training(weights, batch, saved, seeds, *groups)
        put_back = keep_state()
        self._backward(weights, _arguments(other), other_saved, other_seeds, *groups)
        put_back()
        return grads

    def _backward_as_in_training(self, *arguments: Any) -> Tensors:
        """There a gradient is used as soon as it is in `grads`."""
        if not self._halves.can_pause:
            return dict(self._backward(*arguments))
        with mock.patch.object(self._file, "backward", self._backward):
            pieces = in_pieces(self._file, self._code())(*arguments)
            return {key: _copy(grad) for piece in pieces for key, grad in piece.items()}

    def _overwrite_outputs(self) -> None:
        """A script may write to those that eager does not keep for its backward pass."""
        free = [OUTPUT + name for name in self._halves.outputs if name not in self._halves.saved_outputs]
        outputs = {name: output for name in free if (output := self._found.get(name)) is not None}
        self._found.update({name: _copy(output) for name, output in outputs.items()})
        for output in outputs.values():
            if output.is_floating_point() and 0 not in output.stride():
                output.fill_(torch.nan)


def _arguments(batch: Tensors) -> Tensors:
    return {name: tensor for name, tensor in batch.items() if not name.startswith(SEED)}


def _copy(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
