"""A rank file's `measure` and `update`, bound to an optimizer."""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flatten.ir.layout import Layout
from flatten.store.update import Update
from flatten.updating.description import Unserved, flags_of, is_foreach, trained_in
from flatten.updating.held import Held, common_holding, hold, release

Groups = list[dict[str, Any]]
"""As a file's `update` takes them."""

_PLAIN = (nn.Parameter, Tensor)


class NoStateYet(Unserved):
    """torch makes a parameter's state in its first step."""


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

    def unscale(self, inverse_scale: Tensor, eagerly: Callable[[], Tensor]) -> Tensor | None:
        """The norms come with the same pass. Without clipping, torch's own pass does all that there is to do."""
        trained = {id(x) for group in self._optimizer.param_groups for x in group["params"] if x.grad is not None}
        grads = self._measurable() if self._update.unscales and trained == self._served else None
        if not grads or grads[0].dtype == torch.float16 or inverse_scale.device != self._device:
            return None
        norms, found_inf = self._unscale(grads, inverse_scale, eagerly)
        hold(self._params, norms, grads)
        return found_inf

    def total_norm(self, grads: list[Tensor], eagerly: Callable[[], Tensor]) -> Tensor | None:
        places = {id(param.grad): place for place, param in enumerate(self._params)}
        order = [places.get(id(grad), -1) for grad in grads]
        if sorted(order) != list(range(len(self._params))):
            return None
        holding = common_holding(grads)
        norms = holding.norms if holding and holding.factor is None else None
        if norms is None:
            self._release(grads, order)
            if (norms := self._norms()) is None:
                return None
        total = self._total(norms, order, eagerly)
        if not common_holding(grads):
            self._release(grads, order)  # a check may have looked at some
            hold(self._params, norms, grads)
        return total

    def step(self) -> Container[int]:
        """Raises `Unserved`, with all as eager would have it before its step."""
        helds = [param.grad for param in self._params]
        if holding := common_holding(helds):
            for held in helds:
                assert isinstance(held, Held)
                held.holding = None
        release(self._params)
        clip = holding.factor if holding else None
        try:
            groups = self._groups()
        except Unserved:
            if clip is not None:
                torch._foreach_mul_([param.grad for param in self._params], clip)  # type: ignore[misc]
            raise
        self._run(groups, clip)
        return self._served

    @property
    def _optimizer(self) -> Optimizer:
        optimizer = self._reference()
        assert optimizer is not None
        return optimizer

    def _release(self, listed: list[Any], order: list[int]) -> None:
        release(self._params)
        listed[:] = [self._params[place].grad for place in order]

    def _unscale(
        self, grads: list[Tensor], inverse_scale: Tensor, _eagerly: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        norms, found_inf = self._file.measure(grads, inverse_scale)
        return norms, found_inf

    def _norms(self) -> Tensor | None:
        return self._file.measure(grads, None)[0] if (grads := self._measurable()) else None

    def _total(self, norms: Tensor, order: list[int], _eagerly: Callable[[], Tensor]) -> Tensor:
        if order != sorted(order):  # a tensor of indices would make a GPU wait for the host
            each = norms.unbind()
            norms = torch.stack([each[place] for place in order])
        total: Tensor = torch.linalg.vector_norm(norms, 2.0)
        return total

    def _run(self, groups: Groups, clip: Tensor | None) -> None:
        self._file.update(groups, clip)
        torch.autograd.graph.increment_version(self._params)  # or autograd could not tell that a saved weight is stale

    def _measurable(self) -> list[Tensor] | None:
        grads: list[Any] = [param.grad for param in self._params]
        is_fit = self._update.clips and all(self._fits[id(param)](param.grad) for param in self._params)
        is_fit = is_fit and not any(grad.requires_grad for grad in grads)
        return grads if is_fit and _are_apart(grads) and self._is_current() else None

    def _is_current(self) -> bool:
        return self._device.type == "cpu" or self._device.index == torch.cuda.current_device()

    def _groups(self) -> Groups:
        update, optimizer = self._update, self._optimizer
        found = [(group, params) for group in optimizer.param_groups if (params := trained_in(group, self._names))]
        if [list(map(id, params)) for _, params in found] != self._ids:
            raise Unserved("Other parameters have a gradient, or are in other groups, than when they were recorded.")
        if not self._is_current():
            raise Unserved(f"Rank files use the current GPU. Call torch.cuda.set_device({self._device.index}) first.")
        groups = []
        for (group, params), recorded in zip(found, update.groups, strict=True):
            if flags_of(group) != recorded.flags or is_foreach(group, self._device) != update.foreach:
                raise Unserved("An option of the optimizer is on that was off when it was recorded, or the reverse.")
            lists: dict[str, list[Any]] = {"params": params, "grads": [param.grad for param in params]}
            states = [optimizer.state.get(param, {}) for param in params]
            try:
                lists |= {key: [state[key] for state in states] for key in update.state_keys(recorded)}
                counts = {"step": [_count_in(state) for state in states]} if update.counts_steps else {}
            except KeyError:
                raise NoStateYet("The optimizer makes its state in its first step.") from None
            self._require_fit(lists, counts.get("step", ()))
            groups.append(group | lists | counts)
        if not _are_apart([grad for group in groups for grad in group["grads"]]):
            raise Unserved("Two parameters have one gradient.")
        return groups

    def _require_fit(self, lists: dict[str, list[Any]], counts: Sequence[Any]) -> None:
        fits = [self._fits[id(param)] for param in lists["params"]]
        for key, tensors in lists.items():
            if not all(fit(tensor) for fit, tensor in zip(fits, tensors, strict=True)):
                raise Unserved(f"One of the optimizer's `{key}` has another dtype, layout or device than was recorded.")
        if not all(type(count) is Tensor for count in counts):
            raise Unserved("The optimizer's count of steps is not a tensor.")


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
        return x.stride() == strides or all(
            a == b or n == 1 for a, b, n in zip(x.stride(), strides, shape, strict=True)
        )

    return fits


def _are_apart(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
