"""Point the loss of a workload that was built once more at the script's own model."""

from collections.abc import Iterator
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from flatstep.training.runtime import hooks
from flatstep.workloads.step import Loss
from flatstep.workloads.workload import Workload


def loss_for(model: nn.Module, rebuilt: Workload) -> Loss:
    """The loss may hold on to parts of its own model, or to a dict that a hook of that model fills."""
    ours = dict(model.named_modules())
    twins: dict[int, Any] = {}
    for name, module in rebuilt.model.named_modules():
        for theirs, own in _pairs(module, ours[name]) if name in ours else ():
            twins[id(theirs)] = own
    loss: Loss = _rebound(rebuilt.loss, twins)
    return loss


def _pairs(theirs: nn.Module, ours: nn.Module) -> Iterator[tuple[object, object]]:
    yield theirs, ours
    for table in (vars, lambda module: module._parameters, lambda module: module._buffers):
        for key, value in table(theirs).items():
            is_shared = isinstance(value, dict | list | set) or hasattr(value, "__dict__")
            if is_shared and key in table(ours):
                yield value, table(ours)[key]
    for kind in hooks.OF_MODULES:
        for hook, own in zip(getattr(theirs, f"_{kind}").values(), getattr(ours, f"_{kind}").values(), strict=False):
            yield hook, own
            if isinstance(hook, MethodType) and isinstance(own, MethodType):
                yield hook.__self__, own.__self__
            elif isinstance(hook, FunctionType) and hook.__code__ == getattr(own, "__code__", None):
                yield from zip(hook.__closure__ or (), own.__closure__ or (), strict=True)


def _rebound(value: Any, twins: dict[int, Any]) -> Any:
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _rebound(value.__self__, twins))
    if not (isinstance(value, FunctionType) and value.__closure__):
        return value
    cells = tuple(twins.get(id(cell)) or CellType() for cell in value.__closure__)
    function = twins[id(value)] = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
    function.__kwdefaults__ = value.__kwdefaults__
    for old, new in zip(value.__closure__, cells, strict=True):
        if id(old) not in twins:
            twins[id(old)] = new
            with suppress(ValueError):  # a variable that was never set
                new.cell_contents = _rebound(old.cell_contents, twins)
    return function
