"""Step through a file that has two halves, and see what passes between them."""

import ast
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from flatstep.files.manifest import Halves
from flatstep.files.results import OUTPUT, gradient_of
from flatstep.files.uses import ARGUMENT, SEED
from flatstep.training.runtime.pausing import in_pieces

Tensors = dict[str, Tensor]


class WatchedHalves:
    """Stands for the file's `step`, and puts the outputs and the arguments' gradients into `found`."""

    def __init__(self, file: ModuleType, halves: Halves, found: Tensors, code: Callable[[], ast.Module]) -> None:
        """`code` parses the file."""
        self._file, self._code = file, code
        self._halves, self._found, self._step = halves, found, file.step
        self._forward, self._backward = file.forward, file.backward
        vars(file).update(forward=self._noted_forward, backward=self._disturbed_backward)
        self.other_call: tuple[Tensors, Callable[[], Callable[[], None]]] | None = None
        """With this, the step is disturbed as a script may do. It is a second batch, and a function that saves the
        state that a call changes and returns how to put that back."""

    def __call__(self, *inputs: Any) -> tuple[Tensor, Tensors]:
        self._found.clear()
        loss, grads = self._step(*inputs)
        for name in [name for name in grads if name.startswith(ARGUMENT)]:
            self._found[gradient_of(name)] = grads.pop(name)
        return loss, grads

    def _noted_forward(self, weights: Tensors, batch: Tensors) -> tuple[Tensors, Any]:
        outputs, saved = self._forward(weights, _arguments(batch))
        self._found.update({OUTPUT + name: output for name, output in outputs.items()})
        return outputs, saved

    def _disturbed_backward(self, weights: Tensors, batch: Tensors, saved: Any, seeds: Tensors) -> Any:
        batch = _arguments(batch)
        if not self.other_call:
            return self._backward(weights, batch, saved, seeds)
        other, keep_state = self.other_call
        self._overwrite_outputs()
        other_seeds = {name: other.get(SEED + name, seed * 3) for name, seed in seeds.items()}
        put_back = keep_state()
        other_saved = self._forward(weights, _arguments(other))[1]
        self._backward(weights, batch, dict(saved), other_seeds)  # as under retain_graph
        put_back()
        grads = self._backward_as_in_training(weights, batch, saved, seeds)
        put_back = keep_state()
        self._backward(weights, _arguments(other), other_saved, other_seeds)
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
        outputs = [self._found[name] for name in free]
        self._found.update({name: _copy(self._found[name]) for name in free})
        for output in outputs:
            if output.is_floating_point() and 0 not in output.stride():
                output.fill_(torch.nan)


def _arguments(batch: Tensors) -> Tensors:
    return {name: tensor for name, tensor in batch.items() if not name.startswith(SEED)}


def _copy(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
