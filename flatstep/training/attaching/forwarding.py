"""Put stand-ins in front of a model's methods, and leave the model as ordinary as it was."""

import functools
import operator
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

    def __init__(self, model: nn.Module, method: str) -> None:
        self.method, self.own = method, vars(model).get(method)
        covered = self.own or _of_the_class(model, method)
        self.is_bound = isinstance(covered, MethodType) and covered.__self__ is model
        self.covered: Callable[..., Any] = covered.__func__ if self.is_bound else covered
        self.leads_further = False
        """Whether a training call has gone from here to another entrance."""

    def call(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """As without `attach`. The model may be a copy, and torch.compile must be able to trace this."""
        if not self.is_bound:
            return self.covered(*args, **kwargs)
        return (getattr(type(model), self.method) if self.own is None else self.covered)(model, *args, **kwargs)


class _Handler(Protocol):
    model: nn.Module

    def enter(self, entrance: Entrance, arguments: Arguments) -> Any: ...


class _Unbound:
    """The stand-in for what is no method of the model. A copy or a pickle of it is one of what it covers."""

    __slots__ = ("__dict__", "__weakref__", "_function", "_model")

    def __init__(self, function: Callable[..., Any], model: nn.Module) -> None:
        self._function, self._model = function, model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._model, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to_what_it_covers(self)


_entrances: WeakKeyDictionary[Callable[..., Any], Entrance] = WeakKeyDictionary()


def entrance_behind(function: object) -> Entrance | None:
    function = function.__func__ if isinstance(function, MethodType) else function
    return _entrances.get(function) if isinstance(function, FunctionType | _Unbound) else None


def reduced_to_what_it_covers(stand_in: object) -> tuple[Any, ...]:
    return operator.getitem, ((vars(stand_in)["__wrapped__"],), 0)


def own_function(model: nn.Module, method: str) -> Callable[..., Any]:
    """What the files of this method stand for."""
    own: Callable[..., Any] = (vars(model).get(INNER) if method == "forward" else None) or _of_the_class(model, method)
    return own


def _of_the_class(model: nn.Module, method: str) -> Any:
    member = next(vars(base)[method] for base in type(model).__mro__ if method in vars(base))
    return member.__get__(model, type(model)) if hasattr(member, "__get__") else member


def install(model: nn.Module, handler: _Handler) -> None:
    """A copy or a pickle of the model gets none of this."""
    _uncover(model)  # a class may have copied it in a way of its own
    vars(model)[ATTACHMENT] = handler
    for name, function in _HELPERS.items():
        vars(model).setdefault(name, MethodType(function, model))


def cover(model: nn.Module, method: str) -> Entrance:
    """The stand-in is a method if what it covers is one, since libraries look at that when they wrap it."""
    entrance = Entrance(model, method)

    def stand_in(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (found := vars(self).get(ATTACHMENT)) or found.model is not self:
            return entrance.call(self, *args, **kwargs)
        return found.enter(entrance, dict([*enumerate(args), *kwargs.items()]))

    function = functools.wraps(entrance.covered)(stand_in if entrance.is_bound else _Unbound(stand_in, model))
    function.__name__, _entrances[function] = method, entrance  # pickle finds a method by its name
    vars(model)[method] = MethodType(function, model) if entrance.is_bound else function
    return entrance


def cover_a_new_forward(model: nn.Module) -> None:
    """A trainer may have set one. An object that can be called stays as it is, since its owner may go on using it."""
    forward = vars(model).get("forward")
    is_function = forward is None or isinstance(forward, FunctionType | MethodType | functools.partial)
    if is_function and not entrance_behind(forward) and ATTACHMENT in vars(model):
        cover(model, "forward")


def uncovered(attributes: dict[str, Any]) -> dict[str, Any]:
    """A model's attributes as they would be without `attach`."""
    plain: dict[str, Any] = {}
    for name, value in attributes.items():
        if (entrance := entrance_behind(value)) and entrance.method == name:
            plain |= {name: entrance.own} if entrance.own else {}
        elif name not in (ATTACHMENT, INNER) and not _is_helper(name, value):
            plain[name] = value
    return plain


def _uncover(model: nn.Module) -> None:
    plain = uncovered(vars(model))
    vars(model).clear()
    vars(model).update(plain)


def _is_helper(name: str, value: object) -> bool:
    return isinstance(value, MethodType) and value.__func__ is _HELPERS.get(name)


def _call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        # A copy that shares the model's attributes has this very method, and only the caller tells the two apart.
        called: Any = sys._getframe(1).f_locals.get("self")
        if called is not self and getattr(getattr(called, "_call_impl", None), "__self__", None) is self:
            _uncover(self := called)
        cover_a_new_forward(self)
    return type(self)._call_impl(self, *args, **kwargs)


def _compile(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """torch.compile skips torch's own modules, but not behind a stand-in, and would then give other bits."""
    _uncover(self)
    return self.compile(*args, **kwargs)


def _reduce(self: nn.Module, protocol: int) -> Any:
    own = vars(self)
    object.__setattr__(self, "__dict__", uncovered(own))
    try:
        return self.__reduce_ex__(protocol)
    finally:
        object.__setattr__(self, "__dict__", own)


def _replica(self: nn.Module) -> nn.Module:
    """It is a shallow copy, whose stand-ins would still be those of the first card's model."""
    _uncover(replica := type(self)._replicate_for_data_parallel(self))
    return replica  # type: ignore[no-any-return]


_HELPERS: dict[str, Any] = {"_call_impl": _call, "compile": _compile, "__reduce_ex__": _reduce}
_HELPERS["_replicate_for_data_parallel"] = _replica
