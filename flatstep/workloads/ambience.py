"""What libraries hold for a model outside of it: the mesh that is current, or the compiled form of a function.

A recording saves that with its calls, and the workers put it in place. Its kinds of places are part of the format.
"""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from copy import copy
from importlib import import_module
from pkgutil import resolve_name
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from flatstep.workloads.functions import closure_of

_DEEPEST = 4
_MACHINERY = {"torch", "flatstep", *sys.stdlib_module_names}
_PATCHED = "torch.nn.functional"  # context parallelism replaces its attention

Entry = tuple[Literal["import", "attribute", "thread", "context", "cell"], str, Any, Any]
"""The kind of place, the `module:name` of what holds it, the key there, and the value."""


def ambience_of(model: nn.Module, is_own: Callable[[str], bool], is_compiled: Callable[[Any], bool]) -> list[Entry]:
    """Call it where the model's `forward` is called. `is_own` tells whether a file is the user's."""
    packages = {base.__module__.partition(".")[0] for x in model.modules() for base in type(x).__mro__} - {"torch"}
    search, entries = _Search(is_compiled), list[Entry]()
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or name != vars(module).get("__name__") or name.startswith("__"):
            continue
        is_users = is_own(vars(module).get("__file__") or "<built in>")
        if name.partition(".")[0] not in _MACHINERY:
            entries += search.in_threads(name, vars(module))
        if is_users or name.partition(".")[0] in packages or name == _PATCHED:
            entries += search.in_module(name, vars(module))
        if is_users and any(_registers_ops(x) for x in vars(module).values()):
            entries.append(("import", name, None, None))
    return entries


def put_in_place(entries: Sequence[Entry]) -> None:
    for kind, place, key, value in entries:
        holder = resolve_name(place) if ":" in place else import_module(place)
        if kind in ("attribute", "thread"):
            setattr(holder, key, value)
        elif kind == "context":
            holder.set(value)
        elif kind == "cell":
            holder.__closure__[holder.__code__.co_freevars.index(key)].cell_contents = value
        if kind in ("thread", "context"):  # or a GPU's backward pass would run in another thread
            torch.autograd.set_multithreading_enabled(False)


class _Search:
    """Finds the places that lead to a process group, a mesh or a compiled function."""

    def __init__(self, is_compiled: Callable[[Any], bool]) -> None:
        self._is_compiled = is_compiled

    def in_threads(self, module: str, table: dict[str, Any]) -> Iterator[Entry]:
        for name, value in list(table.items()):
            if issubclass(type(value), threading.local) and self._leads(vars(value)):  # its flags belong to the mesh
                yield from (("thread", f"{module}:{name}", key, _as_now(x)) for key, x in vars(value).items())
            elif type(value) is ContextVar and self._leads(value.get(None)):
                yield "context", f"{module}:{name}", None, value.get()

    def in_module(self, module: str, table: dict[str, Any]) -> Iterator[Entry]:
        for name, value in list(table.items()):
            kind, place = type(value), f"{module}:{name}"
            if issubclass(kind, type):
                members = vars(value).items() if value.__module__ == module and value.__qualname__ == name else ()
                for key, member in members:
                    yield from self._in_closure(f"{place}.{key}", member)
            elif kind is FunctionType and "<" not in value.__qualname__:  # any process can import it
                yield from self._in_closure(place, value) if value.__module__ == module else ()
            elif self._leads(value):
                yield "attribute", module, name, _as_now(value)

    def _in_closure(self, place: str, function: Any) -> Iterator[Entry]:
        if type(function) is FunctionType and not self._is_compiled(function):
            yield from (("cell", place, key, x) for key, x in closure_of(function).items() if self._leads(x))

    def _leads(self, value: Any, depth: int = 0) -> bool:
        kind = type(value)
        if issubclass(kind, dist.ProcessGroup | DeviceMesh) or self._is_compiled(value):
            return True
        if depth == _DEEPEST:
            return False
        members: Any = ()
        if kind is dict:
            members = value.values()
        elif kind is list or issubclass(kind, tuple):
            members = value
        elif dataclasses.is_dataclass(kind):
            members = [getattr(value, field.name, None) for field in dataclasses.fields(kind)]
        elif kind is FunctionType:
            members = closure_of(value).values()
        elif kind is functools.partial:
            members = value.func, value.args, value.keywords
        elif kind is MethodType:
            members = [value.__func__]
        return any(self._leads(each, depth + 1) for each in list(members)[:64])


def _as_now(value: Any) -> Any:
    """A stack of meshes is empty again when the recording is saved."""
    return copy(value) if type(value) in (list, dict) else value


def _registers_ops(value: Any) -> bool:
    return issubclass(type(value), torch.library.Library | torch.library.CustomOpDef)
