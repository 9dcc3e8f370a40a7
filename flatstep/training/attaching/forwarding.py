"""Put stand-ins in front of a model's methods, and leave the model as ordinary as it was."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import nn

from flatstep.workloads.parts import Arguments

ATTACHMENT, INNER = "_flatstep", "_flatstep_forward"
"""Attributes of an attached model. The second is the `forward` that files stand for, unless that is the class's."""


class Entrance:
    """One way into a model: a method as its class has it, or a function that someone has set in its place."""

    def __init__(self, method: str, own: Callable[..., Any] | None) -> None:
        self.method, self.own = method, own
        self.leads_further = False
        """Whether a training call has gone from here to another entrance."""

    def on(self, model: nn.Module) -> Callable[..., Any]:
        if isinstance(self.own, MethodType) and isinstance(self.own.__self__, type(model)):
            return MethodType(self.own.__func__, model)  # the model may be a copy
        return self.own or MethodType(getattr(type(model), self.method), model)


class _Handler(Protocol):
    model: nn.Module

    def enter(self, entrance: Entrance, arguments: Arguments) -> Any: ...


_entrances: WeakKeyDictionary[Callable[..., Any], Entrance] = WeakKeyDictionary()


def entrance_behind(function: object) -> Entrance | None:
    function = function.__func__ if isinstance(function, MethodType) else function
    return _entrances.get(function) if isinstance(function, FunctionType) else None


def own_function(model: nn.Module, method: str) -> Callable[..., Any]:
    """What the files of this method stand for."""
    own = vars(model).get(INNER) if method == "forward" else None
    return own or MethodType(getattr(type(model), method), model)


def install(model: nn.Module, handler: _Handler) -> None:
    """A copy or a pickle of the model gets none of this."""
    _uncover(model)  # a class may have copied it in a way of its own
    vars(model)[ATTACHMENT] = handler
    for name, function in _HELPERS.items():
        vars(model).setdefault(name, MethodType(function, model))


def cover(model: nn.Module, method: str) -> Entrance:
    """The stand-in is a method if what it covers is one, since libraries look at that when they wrap it."""
    own = vars(model).get(method)
    entrance = Entrance(method, own)
    is_bound = own is None or (isinstance(own, MethodType) and own.__self__ is model)

    def stand_in(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (found := vars(self).get(ATTACHMENT)) or found.model is not self:
            return entrance.on(self)(*args, **kwargs)
        return found.enter(entrance, dict([*enumerate(args), *kwargs.items()]))

    def unbound(*args: Any, **kwargs: Any) -> Any:
        return stand_in(model, *args, **kwargs)

    covered: Any = entrance.on(model)
    function = functools.wraps(covered.__func__ if is_bound else covered)(stand_in if is_bound else unbound)
    function.__name__, _entrances[function] = method, entrance  # pickle finds a method by its name
    vars(model)[method] = MethodType(function, model) if is_bound else function
    return entrance


def uncovered(attributes: dict[str, Any]) -> dict[str, Any]:
    """A model's attributes as they would be without `attach`."""
    plain: dict[str, Any] = {}
    for name, value in attributes.items():
        if (entrance := entrance_behind(value)) and entrance.method == name:
            plain |= {name: entrance.own} if entrance.own else {}
        elif name not in (ATTACHMENT, INNER) and not _is_helper(name, value):
            plain[name] = value
    return plain


def _uncover(copy: nn.Module) -> None:
    plain = uncovered(vars(copy))
    vars(copy).clear()
    vars(copy).update(plain)


def _is_helper(name: str, value: object) -> bool:
    return isinstance(value, MethodType) and value.__func__ is _HELPERS.get(name)


def _cover_a_new_forward(model: nn.Module) -> None:
    """A trainer may have set one. An object that can be called stays as it is, since its owner may go on using it."""
    forward = vars(model).get("forward")
    is_function = forward is None or isinstance(forward, FunctionType | MethodType | functools.partial)
    if is_function and not entrance_behind(forward) and ATTACHMENT in vars(model):
        cover(model, "forward")


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        # A copy that shares the model's attributes has this very method, and only the caller tells the two apart.
        called = sys._getframe(1).f_locals.get("self")
        if called is not self and getattr(getattr(called, "_call_impl", None), "__self__", None) is self:
            _uncover(self := called)
        _cover_a_new_forward(self)
    return type(self)._call_impl(self, *args, **kwargs)


def _train(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Some wrappers call the `forward` of a model, and never the model."""
    if not torch.compiler.is_compiling():
        _cover_a_new_forward(self)
    return type(self).train(self, *args, **kwargs)


def _state(self: nn.Module) -> Any:
    state = type(self).__getstate__(self)
    return uncovered(state) if isinstance(state, dict) else state


def _replica(self: nn.Module) -> nn.Module:
    """It is a shallow copy, whose stand-ins would still be those of the first card's model."""
    replica: nn.Module = type(self)._replicate_for_data_parallel(self)
    _uncover(replica)
    return replica


_HELPERS: dict[str, Any] = {"_call_impl": _call, "train": _train, "__getstate__": _state}
_HELPERS["_replicate_for_data_parallel"] = _replica
