"""Turn a torch call into plain data that means the same in any process, and make such a call again."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatstep.files.tape import Key
from flatstep.training.witnessing.placeholders import Placeholder
from flatstep.training.witnessing.scopes import open_scopes
from flatstep.workloads.digest import Digester
from flatstep.workloads.parts import PLAIN
from flatstep.workloads.settings import NAMES, Settings, all_settings

MADE = "%"
"""How the name of a call's result starts."""
WEIGHT = "model."
"""The same, for a parameter or a buffer."""

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "Size": torch.Size}
_CONTAINERS |= {kind.__name__: kind for kind in torch.return_types.all_return_types}
_CONTAINER_NAMES = {kind: name for name, kind in _CONTAINERS.items()}
_SPELT = (*PLAIN, EllipsisType, torch.layout)


class Untapeable(FlatstepError):
    """The model does something that no tape can hold. Its text is a predicate: "passes a Generator to torch"."""


class Keys:
    """Spells the torch calls of one call of a model."""

    def __init__(self, inputs: Mapping[str, Tensor], device: torch.device) -> None:
        """`inputs` are the model's weights and the tensors among its arguments, by their names on the tape."""
        self.values: dict[str, Any] = dict(inputs)
        """What each text in a key stands for, except for the results of calls."""
        self.names = {id(tensor): name for name, tensor in inputs.items()}
        self.found: dict[int, Tensor] = {}
        """The tensors that the model has found elsewhere, such as in an attribute."""
        self.settings = self.first_settings = all_settings()
        self.scopes, self._device = open_scopes(device), device
        self._changes: Key = ()

    def of_call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Key:
        """`settings` are then those of this call."""
        if (now := all_settings()) != self.settings:
            self.settings, self._changes = now, _changes(self.first_settings, now)
        if open_scopes(self._device) != self.scopes:
            raise Untapeable(
                "uses a checkpoint, a dispatch mode, inference mode, torch.func, another default device or stream"
            )
        keywords = tuple(zip(kwargs, map(self.of, kwargs.values()), strict=True)) if kwargs else ()
        return _name_of(function), ("tuple", *map(self.of, args)), keywords, self._changes

    def of(self, value: Any) -> Key:
        """The commonest kinds come first."""
        kind = type(value)
        if kind is Placeholder:
            return value.on_tape
        if kind is int or value is None:
            return value
        if name := self.names.get(id(value)):
            return name
        if kind in _CONTAINER_NAMES:
            return _CONTAINER_NAMES[kind], *map(self.of, value)
        if kind is slice:
            return "slice", self.of(value.start), self.of(value.stop), self.of(value.step)
        text = repr(value) if kind is float or kind is bool else self._text_of(value)
        self.values[text] = value
        return text

    def _text_of(self, value: Any) -> str:
        if isinstance(value, _SPELT):
            return repr(value)
        if isinstance(value, torch.device):
            return f"device {value.type if value.index in (None, self._device.index) else value}"
        if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
            raise Untapeable(f"passes a {type(value).__name__} to torch")
        if value.requires_grad:
            raise Untapeable("uses a tensor that requires a gradient, and is neither a parameter nor an argument")
        self.found[id(value)] = value
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # the file has this tensor as a constant
            checksum = Digester(0, torch.device("cpu"))(value.cpu())
            return f"{Layout.of(value).exactly()} on {value.device.type} with the checksum {checksum}"


def inputs_by_name(weights: Mapping[str, Tensor], arguments: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {WEIGHT + name: x for name, x in weights.items()} | {f"argument {k}": x for k, x in arguments.items()}


def key_of_return(outputs: Mapping[str, Key]) -> Key:
    return "return", ("tuple",), tuple(outputs.items()), ()


def value_of(key: Key, find: Callable[[str], Any]) -> Any:
    """`find` gives what a text stands for."""
    if type(key) is str:
        return find(key)
    if type(key) is not tuple:
        return key
    items = [value_of(item, find) for item in key[1:]]
    return slice(*items) if key[0] == "slice" else _CONTAINERS[key[0]](items)


def make_call(function: Callable[..., Any], key: Key, find: Callable[[str], Any]) -> Any:
    return function(*value_of(key[1], find), **{name: value_of(item, find) for name, item in key[2]})


def texts_in(key: Key) -> Iterator[str]:
    if type(key) is str:
        yield key
    elif type(key) is tuple:
        for item in key:
            yield from texts_in(item)


def beside(key: Key, value: Any) -> Iterator[tuple[str, Any]]:
    """Each text in the key of a result, with that part of the real result."""
    if type(key) is str:
        yield key, value
    elif type(key) is tuple:
        for item, part in zip(key[1:], value, strict=True):
            yield from beside(item, part)


def describe(key: Key) -> str:
    """A call as Python would spell it."""

    def spelt(item: Key) -> str:
        return f"[{', '.join(map(spelt, item[1:]))}]" if type(item) is tuple else str(item)

    name, args, keywords, changes = key
    listed = ", ".join([*map(spelt, args[1:]), *(f"{word}={spelt(item)}" for word, item in keywords)])
    return f"{name}({listed})" + (f" with {', '.join(map(' '.join, changes))}" if changes else "")


def _changes(first: Settings, now: Settings) -> Key:
    changed = [(name, value) for name, was, value in zip(NAMES, first, now, strict=True) if was != value]
    if any(name.endswith("autocast") and value for name, value in changed):
        raise Untapeable("turns autocast on")  # its cache would be emptied between two calls, which no tape shows
    return tuple((name, repr(value)) for name, value in changed)


@cache
def _name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(function)
    if function.__name__ in ("__get__", "__set__"):
        return f"Tensor.{function.__self__.__name__}" + ("=" if function.__name__ == "__set__" else "")
    module = getattr(function, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch":
        raise Untapeable(f"calls {module}.{function.__name__}, whose own torch calls are hidden")
    return f"Tensor.{function.__name__}" if "Tensor" in function.__qualname__ else f"{module}.{function.__name__}"
