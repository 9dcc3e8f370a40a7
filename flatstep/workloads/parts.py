"""Take a model's arguments or outputs apart into tensors and the rest, and put other tensors in their place."""

import copy
import dataclasses
import enum
from collections.abc import Mapping
from functools import lru_cache, partial
from numbers import Number
from types import FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import BlockMask

from flatstep.errors import FlatstepError
from flatstep.files.concealing import concealed
from flatstep.files.layout import Layout
from flatstep.workloads import sharding
from flatstep.workloads.functions import held_by, holding, name_of_code

_CHOICES = (enum.Enum, torch.dtype, torch.memory_format, SDPBackend)
PLAIN = (Number, numpy.generic, str, bytes, range, slice, type(None), *_CHOICES)
_DEEPEST = 12
_LARGEST_CHOICE = 8  # a smaller number is taken to choose something, such as a task

Arguments = dict[int | str, Any]
"""Of one call: those that are passed by position under their numbers, and then the keywords."""


def call_with(function: Any, arguments: Arguments) -> Any:
    keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return function(*(value for key, value in arguments.items() if isinstance(key, int)), **keywords)


class Opaque(FlatstepError):
    """A value is more than tensors, numbers, text and containers of those."""


class Parts:
    """`tensors` has each tensor once, by its dotted path. `texts` describes every part.

    A tensor may be a DTensor, or the result of a collective that is still under way.
    """

    def __init__(self, value: Any, lone_name: str = "output", also: type = FakeTensor) -> None:
        """Tensors of the class `also` count as plain ones."""
        self.tensors: dict[str, Tensor] = {}
        self.texts: dict[str, str] = {}
        self.numbers: dict[str, int] = {}
        """The whole numbers among the value's own members."""
        self.functions: list[FunctionType] = []
        """Those in masks of flex attention. Each comes after the ones that it holds."""
        self._names: dict[int, str] = {}
        self._lone_name, self._also = lone_name, also
        self._add(value, "", 0)

    @property
    def texts_without_sizes(self) -> dict[str, str]:
        """What calls have in common that differ only in the sizes of their tensors."""
        tensors = self.tensors.items()
        return self.texts | {name: f"{x.dtype} {x.dim()} {x.device.type} {x.requires_grad}" for name, x in tensors}

    @property
    def texts_of_the_kind(self) -> dict[str, str]:
        """The same for calls whose counts differ too. Flattening finds out whether the model uses those."""
        return self.texts_without_sizes | {name: "a count" for name, x in self.numbers.items() if x > _LARGEST_CHOICE}

    def _add(self, value: Any, path: str, depth: int, is_in_mask: bool = False) -> None:
        """Only a mask's functions are taken apart. Any other may be a callback, which has effects."""
        name = path[:-1] or self._lone_name
        if isinstance(value, Tensor):
            self.texts[name] = self._describe(value, name)
        elif type(value) is not dict and isinstance(value, (*PLAIN, torch.device, type)):  # Number is slow to ask
            self.texts[name] = concealed(repr(value))
            if depth == 1 and isinstance(value, int) and not isinstance(value, bool | enum.Enum):
                self.numbers[name] = value
        elif is_in_mask and type(value) is FunctionType:
            self._add_function(value, path, depth)
        else:
            if depth:
                self.texts[name] = f"a {type(value).__name__}"
            if is_in_mask and type(value) is partial:
                value = {"func": value.func, "args": value.args, "keywords": value.keywords}
            for key, item in _members(value, name, depth):
                self._add(item, f"{path}{key}.", depth + 1, is_in_mask or type(value) is BlockMask)

    def _add_function(self, function: FunctionType, path: str, depth: int) -> None:
        self.texts[path[:-1]] = f"the function {name_of_code(function.__code__)}"
        for key, item in _members(held_by(function), path[:-1], depth):
            self._add(item, f"{path}{key}.", depth + 1, is_in_mask=True)
        self.functions.append(function)

    def _describe(self, tensor: Tensor, name: str) -> str:
        part = tensor if type(tensor) is Tensor else sharding.local(tensor)
        if not (is_plain(part) or isinstance(part, self._also)):
            raise Opaque(f"`{name}` is a {type(tensor).__name__} that is not a plain, dense tensor")
        if (first := self._names.setdefault(id(tensor), name)) != name:
            return f"the same tensor as {first}"
        self.tensors[name] = tensor
        facts = part.dtype, part.shape, part.stride(), part.device, tensor.requires_grad
        text = _text_of(*facts) if type(part) is Tensor else _text_of.__wrapped__(*facts)
        return f"{text}, a part of {sharding.describe_placements(tensor)}" if sharding.is_sharded(tensor) else text


def is_unread(tensor: Tensor) -> bool:
    """Whether it is the output of a flat call that becomes a plain tensor as soon as it is read."""
    return hasattr(type(tensor), "is_unread")


def is_plain(tensor: Tensor) -> bool:
    """Whether its layout and its memory say all that there is to say of its values."""
    if is_unread(tensor):
        return True
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        return False
    is_own_class = type(tensor) in (Tensor, nn.Parameter) or getattr(tensor, "acts_plainly", False)
    is_lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return is_own_class and not (is_lazy or tensor.is_nested) and torch._C._has_storage(tensor)


@lru_cache(maxsize=4096)
def _text_of(dtype: torch.dtype, shape: torch.Size, strides: Any, device: torch.device, requires_grad: bool) -> str:
    return text_of(Layout(str(dtype).removeprefix("torch."), tuple(shape), strides), device, requires_grad)


def text_of(layout: Layout, device: torch.device, requires_grad: bool) -> str:
    return f"{layout.exactly()} on {device.type}{' that requires grad' if requires_grad else ''}"


def _members(value: Any, name: str, depth: int) -> Any:
    if type(value) is dict and depth <= _DEEPEST:
        return value.items()
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__") and depth <= _DEEPEST:  # it has slots
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    is_object = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, torch.types.py_sym_types))
    if depth > _DEEPEST or not (is_object or isinstance(value, Mapping | tuple | list)):
        raise Opaque(f"`{name}` is a {type(value).__name__}, and not a tensor, a number, text or a container of those")
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return (value if isinstance(value, Mapping) else vars(value)).items()


class Skeleton:
    """A value without its tensors."""

    def __init__(self, value: Any, tensors: Mapping[str, Tensor]) -> None:
        self._slots = {name: torch.empty(0) for name in tensors}
        slots = {id(tensor): self._slots[name] for name, tensor in tensors.items()}
        self._value = _copied(value, Parts(value).functions, slots)
        self.functions = Parts(self._value).functions

    def new_slots(self) -> dict[str, Tensor]:
        """An empty tensor for each name."""
        return {name: torch.empty(0) for name in self._slots}

    def filled(self, tensors: Mapping[str, Tensor]) -> Any:
        return _copied(self._value, self.functions, {id(slot): tensors[name] for name, slot in self._slots.items()})


def _copied(value: Any, functions: list[FunctionType], copies: dict[int, Any]) -> Any:
    """With `copies` in place of the objects that have those ids. By itself, `deepcopy` looks into no function."""
    for function in functions:
        if held := {name: copy.deepcopy(each, copies) for name, each in held_by(function).items()}:
            copies.setdefault(id(function), holding(function.__code__, function.__globals__, held))
    return copy.deepcopy(value, copies)


def laid_out(layout: Layout, values: Tensor) -> Tensor:
    """A copy with exactly these strides, which may leave gaps or repeat elements."""
    tensor = values.new_zeros(layout.extent).as_strided(layout.shape, layout.strides)
    once = tuple(slice(None if stride else 1) for stride in layout.strides)
    tensor[once] = values.detach()[once]
    return tensor
