"""A rank file's `update`, bound to an optimizer."""

import itertools
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flatstep.files.layout import Layout
from flatstep.files.update import Update
from flatstep.training.runtime.ledger import Eager
from flatstep.training.updating.description import flags_of, is_foreach, trained_in
from flatstep.workloads.memory import overlap

Groups = list[dict[str, Any]]
"""As a file's `update` takes them."""

_PLAIN = (nn.Parameter, Tensor)


class FlatUpdate:
    """A `Handler`. Kernels take addresses, so each call first checks all that the file was proven for."""

    def __init__(self, file: ModuleType, update: Update, optimizer: Optimizer, params: Mapping[str, nn.Parameter]):
        """`params` are all of the model's."""
        self._file, self._update, self._reference = file, update, weakref.ref(optimizer)
        self._names = {id(param): name for name, param in params.items()}
        self._all = list(params.values())  # so that their ids stay theirs
        self._params = [params[name] for name in update.layouts]
        self._ids = [[id(params[name]) for name in group.params] for group in update.groups]
        self._served = {id(param) for param in self._params}
        self._device = self._params[0].device
        self._fits = {id(params[name]): _fitting(layout, self._device) for name, layout in update.layouts.items()}

    def step(self) -> Container[int]:
        """Raises `Eager` before it has changed anything."""
        self._run(self._groups())
        return self._served

    @property
    def _optimizer(self) -> Optimizer:
        optimizer = self._reference()
        assert optimizer is not None
        return optimizer

    def _run(self, groups: Groups) -> None:
        self._call_file(groups)
        torch.autograd.graph.increment_version(self._params)  # or autograd could not tell that a saved weight is stale

    def _call_file(self, groups: Groups) -> None:
        if getattr(self._file, "FORMAT", None) == 1:  # its `update` also takes a factor for clipping
            self._file.update(groups, None)
        else:
            self._file.update(groups)

    def _groups(self) -> Groups:
        update, optimizer = self._update, self._optimizer
        found = [(group, params) for group in optimizer.param_groups if (params := trained_in(group, self._names))]
        if [list(map(id, params)) for _, params in found] != self._ids:
            raise Eager("Other parameters have a gradient, or are in other groups, than when they were recorded.")
        if self._device.type == "cuda" and self._device.index != torch.cuda.current_device():
            raise Eager(f"Rank files use the current GPU. Call torch.cuda.set_device({self._device.index}) first.")
        groups, written = [], list[Tensor]()
        for (group, params), recorded in zip(found, update.groups, strict=True):
            if flags_of(group) != recorded.flags or is_foreach(group, self._device) != update.foreach:
                raise Eager("An option of the optimizer is on that was off when it was recorded, or the reverse.")
            lists: dict[str, list[Any]] = {"params": params, "grads": [param.grad for param in params]}
            states = [optimizer.state.get(param, {}) for param in params]
            try:
                lists |= {key: [state[key] for state in states] for key in update.state_keys(recorded)}
                counts = {"step": [_count_in(state) for state in states]} if update.counts_steps else {}
            except KeyError:
                raise Eager("The optimizer makes its state in its first step.", is_planned=True) from None
            self._require_fit(lists, counts.get("step", ()))
            groups.append(group | lists | counts)
            written += itertools.chain(*lists.values())
        if overlap(written):
            raise Eager("Two of the optimizer's parameters, gradients or tensors of state share memory.")
        return groups

    def _require_fit(self, lists: dict[str, list[Any]], counts: Sequence[Any]) -> None:
        fits = [self._fits[id(param)] for param in lists["params"]]
        for key, tensors in lists.items():
            if not all(fit(tensor) for fit, tensor in zip(fits, tensors, strict=True)):
                raise Eager(f"One of the optimizer's `{key}` has another dtype, layout or device than was recorded.")
        if not all(type(count) is Tensor for count in counts):
            raise Eager("The optimizer's count of steps is not a tensor.")


def _count_in(state: dict[str, Any]) -> Any:
    """torch keeps it on the host, unless the state was loaded with `map_location="cuda"`."""
    if type(count := state["step"]) is Tensor and not count.is_cpu:
        count = state["step"] = count.cpu()
    return count


def _fitting(layout: Layout, device: torch.device) -> Callable[[Any], bool]:
    dtype, shape, strides = getattr(torch, layout.dtype), tuple(layout.shape), tuple(layout.strides)

    def fits(x: Any) -> bool:
        if type(x) not in _PLAIN or x.dtype is not dtype or x.shape != shape or x.device != device or x.is_sparse:
            return False
        if x.is_neg():  # its memory holds the values with the other sign
            return False
        return x.stride() == strides or all(
            a == b or n == 1 for a, b, n in zip(x.stride(), strides, shape, strict=True)
        )

    return fits
