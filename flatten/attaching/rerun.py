"""Make a flat call once more eagerly, beside the script's own autograd graph."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from flatten.attaching.binding import Binding, Tensors
from flatten.attaching.forwarding import plain_forward
from flatten.eager.casting import casting
from flatten.eager.parts import call_with
from flatten.eager.uses import Use, backward_by_use, cached_casts, find_uses
from flatten.ir.uses import ARGUMENT, CAST, owner_of


class Rerun(ExitStack):
    """Within this the model has stand-ins for its parameters, so no hook of theirs runs and DDP sees nothing."""

    def __init__(self, binding: Binding, arguments: Tensors, stays_tied: bool = False) -> None:
        """The gradients of one that `stays_tied` can be differentiated again."""
        super().__init__()
        self._binding, self._stays_tied = binding, stays_tied
        with torch.enable_grad():
            params = {name: x for name, x in binding.model.named_parameters() if x.requires_grad}
            self._params = {name: x.view_as(x) if stays_tied else _leaf(x) for name, x in params.items()}
            needing = {name: x for name, x in arguments.items() if x.requires_grad}
            self._needing = {name: torch.ops.aten.alias(x if stays_tied else _leaf(x)) for name, x in needing.items()}
        self._arguments = arguments | self._needing
        self._sources = self._params | {ARGUMENT + name: x for name, x in self._needing.items()}
        for rnn in (module for module in binding.model.modules() if isinstance(module, nn.RNNBase)):
            lists = {name: vars(rnn)[name] for name in ("_flat_weights", "_flat_weight_refs")}
            self.callback(vars(rnn).update, lists)  # or it would hold on to the stand-ins
        self.enter_context(_reparametrize_module(binding.model, self._params, tie_weights=True))

    def forward(self) -> Any:
        binding = self._binding
        with torch.enable_grad(), casting(binding.device.type, binding.halves.autocast):
            outputs = call_with(plain_forward(binding.model), binding.arguments.filled(self._arguments))
            if not self._stays_tied:
                names = [owner_of(key) for key in binding.halves.uses if key.endswith(CAST)]
                self._sources |= cached_casts({name: self._params[name] for name in names})
        return outputs

    def uses(self, outputs: Tensors) -> dict[str, Use]:
        return find_uses(outputs.values(), self._sources)

    def backward(self, outputs: Tensors, seeds: Tensors) -> Tensors:
        """The gradient of each use."""
        seeded, grads = [outputs[name] for name in seeds], dict[str, Tensor]()
        if self._stays_tied:
            sources = list(self._sources.values())
            totals = torch.autograd.grad(seeded, sources, list(seeds.values()), create_graph=True, allow_unused=True)
            keys = {owner_of(key): key for key in self._binding.halves.uses}
            return {keys[name]: grad for name, grad in zip(self._sources, totals, strict=True) if grad is not None}
        uses = self.uses(outputs)
        backward_by_use(seeded, list(seeds.values()), self._sources.values(), uses, grads.__setitem__)
        return grads


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
