"""Get between a script and torch's unscaling, clipping and optimizer step. All private API for that is here.

The public functions still run, with their checks, hooks and schedulers. Only the parts that touch tensors are replaced,
and for the gradients of an optimizer that is not attached they do what they did.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Container
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types as _types_of_optimizers
from torch.utils._foreach_utils import _foreach_supported_types

from flatten.updating.held import Held, common_holding, release


class Handler(Protocol):
    """Does an optimizer's work on tensors. `eagerly` has torch do it, and None leaves it to torch."""

    def unscale(self, inverse_scale: Tensor, eagerly: Callable[[], Tensor]) -> Tensor | None:
        """Returns whether a gradient holds an inf or a NaN."""

    def total_norm(self, grads: list[Tensor], eagerly: Callable[[], Tensor]) -> Tensor | None:
        """The gradients may be any model's."""

    def step(self) -> Container[int]:
        """Returns the ids of the parameters that it has updated. torch goes on with the others."""


_handlers: "weakref.WeakKeyDictionary[Optimizer, weakref.ref[Handler]]" = weakref.WeakKeyDictionary()
"""The optimizer owns its handler, which may lead back to it through the model."""


def handler_of(optimizer: Optimizer) -> Handler | None:
    return reference() if (reference := _handlers.get(optimizer)) else None


def all_handlers() -> list[Handler]:
    return [handler for reference in list(_handlers.values()) if (handler := reference())]


def intercept(optimizer: Optimizer, handler: Handler) -> None:
    """A copy or a pickle of the optimizer is an ordinary one."""
    _intercept_functions()
    _handlers[optimizer] = weakref.ref(handler)
    reference: Any = weakref.ref(optimizer)
    done: Container[int] = ()

    def init_group(group: dict[str, Any], *lists: Any) -> Any:
        """`step` collects each group's tensors with this, and then updates what was collected."""
        nonlocal done
        this = reference()
        if not _is_captured():
            if group is this.param_groups[0]:
                done = handler.step()
            group = group | {"params": [param for param in group["params"] if id(param) not in done]}
        return type(this)._init_group(this, group, *lists)

    vars(optimizer)["_init_group"] = init_group


def step_eagerly(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """torch's own step on these groups alone, without the optimizer's hooks. Call it with gradients off."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(defaults=optimizer.defaults, state=optimizer.state, param_groups=groups)
    inspect.unwrap(type(optimizer).step)(twin)


def _is_captured() -> bool:
    """By torch.compile or into a CUDA graph. A replay would skip the handler's checks, and keep its addresses."""
    if torch.compiler.is_compiling() or TracingContext.try_get() is not None:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _intercept_functions() -> None:
    """Once in a process. `clip_grad_norm_` looks its two parts up at each call, however it was imported."""
    kinds: Any
    for kinds in (_foreach_supported_types, _types_of_optimizers):
        kinds.append(Held)  # or torch would take other kernels for a stand-in
    for owner, name, own in (
        (clip_grad, "_get_total_norm", _total_norm),
        (clip_grad, "_clip_grads_with_norm_", _clip),
        (torch.GradScaler, "_unscale_grads_", _unscale),
    ):
        setattr(owner, name, _in_front_of(getattr(owner, name), own))


def _in_front_of(original: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    """torch passes all arguments by position. Any other call is not from there, and is left alone."""
    count = len(inspect.signature(own).parameters) - 1

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        if _is_captured() or kwargs or len(args) != count:
            return original(*args, **kwargs)
        with torch.no_grad():
            return own(original, *args)

    return function


def _total_norm(original: Any, grads: Any, norm_type: float, error_if_nonfinite: bool, foreach: bool | None) -> Tensor:
    eagerly: Callable[[], Tensor] = functools.partial(original, grads, norm_type, error_if_nonfinite, foreach)
    is_usual = type(grads) is list and grads and norm_type == 2 and foreach is None
    for handler in all_handlers() if is_usual else ():
        if (norm := handler.total_norm(grads, eagerly)) is not None:
            return eagerly() if error_if_nonfinite and not norm.isfinite() else norm
    return eagerly()


def _clip(original: Any, params: Any, max_norm: float, total_norm: Tensor, foreach: bool | None) -> None:
    holding = common_holding([x.grad for x in params if x.grad is not None]) if type(params) is list else None
    if holding and holding.factor is None and total_norm.dtype == holding.norms.dtype:
        one = SimpleNamespace(grad=holding.norms.new_ones(()))
        original([one], max_norm, total_norm, foreach)  # so that the formula is torch's
        holding.factor = one.grad
    else:
        original(params, max_norm, total_norm, foreach)


def _unscale(
    original: Any, scaler: Any, optimizer: Optimizer, inverse_scale: Tensor, found_inf: Tensor, allow_fp16: bool
) -> dict[torch.device, Tensor]:
    def eagerly() -> dict[torch.device, Tensor]:
        return dict(original(scaler, optimizer, inverse_scale, found_inf, allow_fp16))

    if isinstance(optimizer, Optimizer) and (handler := handler_of(optimizer)):
        release([param for group in optimizer.param_groups for param in group["params"]])
        if (found := handler.unscale(inverse_scale, lambda: eagerly()[inverse_scale.device])) is not None:
            return {found.device: found}
    return eagerly()
