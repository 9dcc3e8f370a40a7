"""Stand-ins for the gradients between clipping and the optimizer's step.

Clipping multiplies every gradient, and the update then reads it again. To save that pass, the product is only noted.
A script that looks at a gradient in between gets it multiplied first, so it sees what it would without flatstep.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from flatten.errors import FlatstepError

_OWN_USES = 2  # of a storage: the held gradient, and the Python object that is asked
_UNUSED_KEY = "CustomRNGKeyId"  # torch has no kernels for it, and it ranks below a subclass's own dispatch


@dataclass
class Holding:
    """What is known of one step's gradients, for as long as nothing has looked at any of them."""

    norms: Tensor
    factor: Tensor | None = None
    """What each has yet to be multiplied by."""


class Held(Tensor):
    """A parameter's `.grad`. It has no memory of its own, so no code can read an unclipped value through it."""

    plain: Tensor
    holding: Holding | None
    """None once it has been looked at."""
    _owner: "weakref.ref[nn.Parameter]"

    @staticmethod
    def __new__(cls: Any, param: nn.Parameter, plain: Tensor, holding: Holding) -> "Held":
        held: Held = Tensor._make_wrapper_subclass(
            cls, plain.shape, plain.stride(), dtype=plain.dtype, device=plain.device, _extra_dispatch_keys=_guard()[0]
        )
        torch._C._set_throw_on_mutable_data_ptr(held)
        held.plain, held.holding, held._owner = plain, holding, weakref.ref(param)
        return held

    def settled(self) -> Tensor:
        """The gradient, with the values that eager has by now."""
        holding, self.holding = self.holding, None
        if holding and holding.factor is not None:
            torch._foreach_mul_([self.plain], holding.factor)
        return self.plain

    def released(self) -> Tensor:
        """The same, and the parameter has it back."""
        plain = self.settled()
        if (param := self._owner()) is not None and param.grad is self:
            param.grad = plain
        return plain

    @classmethod
    @torch._disable_dynamo
    def __torch_function__(cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Held, Held.released, (args, kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():  # for one in a container that was not looked into
            return func(*args, **kwargs)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """From C++, as when a backward pass adds to it. That may be using `.grad`, which therefore stays."""
        args, kwargs = tree_map_only(Held, Held.settled, (args, kwargs or {}))
        return func(*args, **kwargs)


@functools.cache
def _guard() -> tuple[torch._C.DispatchKeySet, list[torch.library.Library]]:
    """`x.data = param.grad` asks no subclass, and gives x a null pointer. x gets this key too, so its ops raise."""

    def refuse(*_args: Any, **_kwargs: Any) -> None:
        raise FlatstepError(
            "This tensor's `.data` was set to a gradient before the optimizer's step, when flatstep keeps a stand-in "
            "in `.grad`. Set it to `param.grad.detach()`, which is the gradient itself."
        )

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(refuse, _UNUSED_KEY)
    aten.impl("copy_", refuse, _UNUSED_KEY)  # its one kernel is for all keys
    return torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_UNUSED_KEY)), [others, aten]


def hold(params: Sequence[nn.Parameter], norms: Tensor, listed: list[Any]) -> None:
    """Put a stand-in into each `.grad`, unless the script has another way to a gradient's memory.

    `listed` is the caller's list of the gradients, whose references would count as such a way. It is kept up to date.
    """
    if torch.is_inference_mode_enabled():  # a later backward pass could not add to a stand-in that is made there
        return
    holding, owners = Holding(norms), {id(param.grad): param for param in params}
    listed_owners = [owners[id(grad)] for grad in listed]
    originals = [_cover(param, holding) for param in params]
    listed[:] = [param.grad for param in listed_owners]
    helds: list[Any] = [param.grad for param in params]
    if any(torch._C._storage_Use_Count(held.plain.untyped_storage()._cdata) > _OWN_USES for held in helds):
        for param, held, original in zip(params, helds, originals, strict=True):
            param.grad = held.plain if original() is None else original()
        listed[:] = [param.grad for param in listed_owners]


def _cover(param: nn.Parameter, holding: Holding) -> "weakref.ref[Tensor]":
    assert param.grad is not None
    original = weakref.ref(param.grad)
    param.grad = Held(param, param.grad.detach(), holding)
    return original


def common_holding(grads: Sequence[Tensor | None]) -> Holding | None:
    """If these are all of one step's gradients, and nothing has looked at any."""
    holding = grads[0].holding if grads and type(grads[0]) is Held else None
    is_whole = holding and len(set(map(id, grads))) == len(grads) == len(holding.norms)
    return holding if is_whole and all(type(x) is Held and x.holding is holding for x in grads) else None


def release(params: Sequence[Tensor]) -> None:
    for param in params:
        if type(grad := param.grad) is Held:
            param.grad = grad.settled()
