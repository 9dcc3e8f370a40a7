"""The arguments of a compiled function as a Python literal, which a rank file holds beside the call's tensors.

Numbers, text, lists, tuples and dicts are themselves. Bytes stand for a tensor, or are the path of an object in the
model. Any other object is a dict of its members, with its kind under `_KIND`.
"""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from operator import attrgetter
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask
from torch.nn.utils.stateless import _reparametrize_module

from flatstep.errors import FlatstepError
from flatstep.workloads.functions import closure_of, held_by, holding, name_of_code, with_inner
from flatstep.workloads.parts import PLAIN

_MARKS = {(False, False): b"fixed", (False, True): b"trained", (True, False): b"frozen", (True, True): b"parameter"}
"""For a tensor, by whether it is a parameter and whether it requires a gradient."""
_FACTS = {mark: facts for facts, mark in _MARKS.items()}
_KIND = b"is"
_NEVER_BY_PATH = (float, torch.dtype, torch.device, FunctionType, MethodType, partial)  # a function may hold a weight
_DEEPEST = 24  # a closure may hold itself


class Unspellable(FlatstepError):
    """Its text names what the call takes."""


class Speller:
    """Make it before the model's call. What the call itself puts into the model has no path in a flat call."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._paths = model, dict[int, tuple[bytes, object]]()
        for path, module in model.named_modules(prefix="model"):
            for key, each in (("", module), *vars(module).items()):
                self._paths.setdefault(id(each), (f"{path}.{key}".rstrip(".").encode(), each))

    def spell(self, value: Any, inputs: list[Tensor], functions: set[str], depth: int = 0) -> Any:
        """Adds its tensors and its modules' trained parameters to `inputs`, and its functions' names to `functions`."""
        kind, spell = type(value), partial(self.spell, inputs=inputs, functions=functions, depth=depth + 1)
        if depth > _DEEPEST:
            raise Unspellable("a value that holds itself")
        if isinstance(value, Tensor):
            inputs.append(value)
            is_parameter = any(value is each for each in self._model.parameters())
            return _MARKS[is_parameter, value.requires_grad and torch.is_grad_enabled()]
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, tuple):
            return kind(map(spell, value))
        if kind is dict and all(type(key) in (int, str) for key in value):
            return {key: spell(item) for key, item in value.items()}
        path, _ = self._paths.get(id(value), (None, None))
        if not path or isinstance(value, _NEVER_BY_PATH):
            name, members = _taken_apart(value)
            if kind is FunctionType:
                functions.add(members["code"])
            return {_KIND: name} | spell(members)
        inputs += _trained_parameters(value).values()
        return path


def _taken_apart(value: Any) -> tuple[str, dict[str, Any]]:
    kind = type(value)
    if kind is FunctionType:
        _require_no_data(*closure_of(value).values(), *value.__defaults__ or (), *(value.__kwdefaults__ or {}).values())
        return "function", {"code": name_of_code(value.__code__), "held": held_by(value)}
    if kind is partial:
        _require_no_data(*value.args, *value.keywords.values())
        return "partial", {"function": value.func, "args": value.args, "keywords": value.keywords}
    if kind is MethodType:
        return "method", {"owner": value.__self__, "name": value.__name__}
    if kind in (BlockMask, AuxRequest):
        return kind.__name__, vars(value) if kind is BlockMask else value._asdict()
    if kind in (float, torch.dtype, torch.device):
        return kind.__name__, {"name": value.type if kind is torch.device else str(value).removeprefix("torch.")}
    raise Unspellable(f"a {kind.__name__}, and that is no tensor, number, text, function or part of the model")


def _require_no_data(*variables: Any) -> None:
    """git gets the rank file, and a function may read only one entry of a whole batch or a whole config."""
    for value in variables:
        if isinstance(value, dict | list | tuple):
            is_dict, items = isinstance(value, dict), list(value.values() if isinstance(value, dict) else value)
            if any(isinstance(item, PLAIN if is_dict else str) for item in items):
                raise Unspellable(
                    "a function that holds a container of data. Have it hold only the values that it uses"
                )
            _require_no_data(*items)


class Reader:
    """Makes the arguments of one call again. Until `stack` closes, a module among them has parameters from `inputs`."""

    def __init__(self, model: Callable[[], nn.Module], inputs: Sequence[Tensor], stack: ExitStack) -> None:
        self._model, self._remaining, self._stack, self._device = model, iter(inputs), stack, inputs[0].device
        self.leaves: list[Tensor] = []
        """One for each input that has been read."""

    def read(self, spelt: Any) -> Any:
        kind = type(spelt)
        if kind is bytes:
            return self._leaf(*_FACTS[spelt]) if spelt in _FACTS else self._in_the_model(spelt.decode())
        if kind in (list, tuple):
            return kind(map(self.read, spelt))
        if kind is not dict:
            return spelt
        members = {key: self.read(item) for key, item in spelt.items()}
        if (name := members.pop(_KIND, None)) == "device":
            return self._device if members["name"] == self._device.type else torch.device(members["name"])
        return _MAKERS[name](**members) if name else members

    def _leaf(self, is_parameter: bool, is_trained: bool) -> Tensor:
        tensor = next(self._remaining).detach()
        self.leaves.append(nn.Parameter(tensor, is_trained) if is_parameter else tensor.requires_grad_(is_trained))
        return self.leaves[-1]

    def _in_the_model(self, path: str) -> Any:
        found = attrgetter(path)(SimpleNamespace(model=self._model()))
        if params := {key: self._leaf(True, True) for key in _trained_parameters(found)}:
            self._stack.enter_context(_reparametrize_module(found, params, tie_weights=True))
        return found


def _trained_parameters(value: Any) -> dict[str, Tensor]:
    named = value.named_parameters() if isinstance(value, nn.Module) else ()
    return {name: param for name, param in named if param.requires_grad}


def live_functions(even_frozen: bool = False) -> Iterator[FunctionType]:
    """All of this process. torchtitan hides its objects from the collector, and to look at those is slow."""
    if is_frozen := even_frozen and gc.get_freeze_count():
        gc.unfreeze()
        gc.collect()
    found = [each for each in gc.get_objects() if type(each) is FunctionType]
    if is_frozen:
        gc.freeze()
    return iter(found)


@cache
def code_named(name: str) -> tuple[CodeType, dict[str, Any]]:
    """With its globals. A function that the model makes in its call is gone, but the one that defines it is there."""
    file = name.partition(":")[0]
    for even_frozen in (False, True):
        for function in (each for each in live_functions(even_frozen) if each.__code__.co_filename.endswith(file)):
            for code in (code for code in with_inner(function.__code__) if name_of_code(code) == name):
                return code, function.__globals__
    raise FlatstepError(f"The rank file passes {name} to a compiled function, and that code has changed or is gone.")


def _function(code: str, held: dict[str, Any]) -> FunctionType:
    found, own_globals = code_named(code)
    named = own_globals.get(found.co_qualname)  # torch knows some by their identity, such as `noop_mask`
    return named if getattr(named, "__code__", None) is found and not held else holding(found, own_globals, held)  # type: ignore[return-value]


def _block_mask(**members: Any) -> BlockMask:
    vars(mask := object.__new__(BlockMask)).update(members)
    return mask


_MAKERS: dict[str, Callable[..., Any]] = {
    "function": _function,
    "partial": lambda function, args, keywords: partial(function, *args, **keywords),
    "method": lambda owner, name: getattr(owner, name),
    "BlockMask": _block_mask,
    "AuxRequest": AuxRequest,
    "float": lambda name: float(name),
    "dtype": lambda name: getattr(torch, name),
}
