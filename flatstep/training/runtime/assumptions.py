"""What a trace takes for granted about Python's state: attributes, hooks, and the variables of the user's functions."""

import os
import pickle
import random
import sys
import sysconfig
import threading
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from flatstep import home
from flatstep.files.layout import Layout
from flatstep.files.manifest import Surroundings
from flatstep.training.runtime import hooks
from flatstep.training.runtime.watchlist import Watchlist
from flatstep.workloads.checkpointing import Checkpointed
from flatstep.workloads.digest import Digester
from flatstep.workloads.functions import loaded, text_of
from flatstep.workloads.parts import PLAIN

_STAND_INS_FOR_FORWARD = ("forward", "_compiled_call_impl")
_BOOKKEEPING = frozenset(vars(nn.Module()))
_HOOK_TABLES = [f"_{kind}" for kind in hooks.OF_MODULES]
_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen ", "<built in>")
_DEEPEST = 8
_RUN_BY_PYTHON = ("__init__", "__call__")
_PYTHON = sysconfig.get_python_version()  # another one has other bytecode

CODE_OF = "The code of "
GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)


class _EveryName(set[str]):
    def __contains__(self, name: object) -> bool:
        return not str(name).startswith("__")


EVERY_NAME = _EveryName()


class Reading:
    """That state at one moment. `texts` describes each value by its path, and `is_current` is quick."""

    def __init__(
        self,
        model: nn.Module,
        loss: object,
        names: Collection[str] | None,
        skipped: Collection[str] = (),
        surroundings: Surroundings | None = None,
        is_inside: bool = False,
    ) -> None:
        """It covers the attributes that have one of the `names`, or with None every public one.

        What `is_inside` the model's own `forward` leaves out what wraps that, and the hooks that autograd runs.
        """
        self._is_inside, self._model = is_inside, model
        self.texts: dict[str, str] = {}
        self.hooks: dict[str, str] = {}
        """The hooks, and what else changes the code that a module runs, by where they are."""
        self.code: dict[str, CodeType | type] = {}
        """What each function and module runs. Unlike the texts, this means nothing to another process."""
        self.tensors: dict[str, bool] = {}
        """The parameters and buffers, and whether each is set."""
        self.places: dict[str, tuple[Any, Any]] = {}
        """The dict or list that holds each value, and its key there."""
        self.classes: set[type] = set()
        self._names, self._skipped = names, frozenset(skipped)
        self._sized: list[Any] = []
        self._entries: list[tuple[Any, Any]] = []
        self._contents: list[tuple[Tensor, Layout, Tensor]] = []
        self._arrays: list[tuple[numpy.ndarray, bytes]] = []
        self._outside: list[tuple[Callable[[], bytes | None], bytes | None]] = []
        self._modules, self._params = list(model.modules()), list(model.parameters())
        self._module_classes = list(map(type, self._modules))
        self._seen: dict[object, object] = {id(x): x for x in (*self._modules, *self._params, *model.buffers())}
        self._digest = Digester(0, torch.device("cpu"))
        for name, module in model.named_modules():
            self._module(f"model.{name}".rstrip("."), module)
        self._hook_tables = dict(hooks.tables(model, is_inside))
        for place, table in self._hook_tables.items():
            self._hooks(place, table)
        self._function("the loss", loss, 0)
        self._surroundings(surroundings or Surroundings())
        del self._seen
        self._watchlist = Watchlist(self._entries, self._sized)
        self._last_handle = RemovableHandle.next_id

    def is_current(self) -> bool:
        """Whether everything is the very object that it was. If not, a new reading may still give the same texts."""
        return (
            self._watchlist.is_current()
            and list(map(type, self._modules)) == self._module_classes
            and self._has_no_new_hook()
            # By content, since a write through `.data` leaves no other sign.
            and all(Layout.of(x) == layout and _bytes(x).equal(was) for x, layout, was in self._contents)
            and all(array.tobytes() == was for array, was in self._arrays)
            and all(read() == was for read, was in self._outside)
        )

    def _has_no_new_hook(self) -> bool:
        """torch numbers every hook that is registered, which spares most calls a look at each module."""
        if (
            self._last_handle != RemovableHandle.next_id
            and dict(hooks.tables(self._model, self._is_inside)) != self._hook_tables
        ):
            return False
        self._last_handle = RemovableHandle.next_id
        return True

    def _surroundings(self, read: Surroundings) -> None:
        sources = {path_of_variable(name): partial(os.environb.get, os.fsencode(name)) for name in read.variables}
        for path, source in (sources | {f"The file {name}": partial(_contents, name) for name in read.files}).items():
            if path not in self._skipped:
                self._outside.append((source, data := source()))
                self.texts[path] = "missing" if data is None else f"one with the checksum {zlib.crc32(data):08x}"
        for module, _, name in (each.partition(":") for each in read.library_globals):
            if module in sys.modules and name in (table := vars(sys.modules[module])):
                self._value(f"{module}.{name}", table, name, 0)

    def _module(self, path: str, module: nn.Module) -> None:
        own, self.code[f"The class of {path}"] = vars(module), type(module)
        for table in (module._parameters, module._buffers):
            self._sized.append(table)
            for name, tensor in table.items():
                if tensor is None or table is module._parameters:  # a new parameter has hooks of its own
                    self._watch(table, name)
                self.tensors[f"{path}.{name}"] = tensor is not None
        if self._is_inside and module is self._model:
            return self._object(path, module, 0)
        for name in _HOOK_TABLES:  # a script may write to one, or replace it, without torch's counting that
            self._sized.append(self._watch(own, name))
        for name in filter(own.__contains__, _STAND_INS_FOR_FORWARD):
            forward = self._watch(own, name)
            if isinstance(forward, Checkpointed):  # the script's model is without it, and the step stands for it
                forward = forward.args[0]
            if forward is not None and forward != MethodType(type(module).forward, module):
                self.hooks[f"The forward that is set on {path}"] = _name_of(forward)
                self._function(f"{path}.{name}", forward, 0)
        self._object(path, module, 0)

    def _hooks(self, place: str, table: dict[int, Any]) -> None:
        self._sized.append(table)
        found = hooks.that_count([self._watch(table, key) for key in table])
        if found:
            self.hooks[f"The {place}"] = ", ".join(map(_name_of, found))
        for number, hook in enumerate(found):
            self._function(f"Number {number} of the {place}", hook, 0)

    def _object(self, path: str, holder: object, depth: int, also: Collection[str] = ()) -> None:
        own, cls = vars(holder) if hasattr(holder, "__dict__") else _Slots(holder), type(holder)
        if cls in (SimpleNamespace, threading.local):  # in C, nothing can note which attributes are read
            also = list(own)
        self._sized.append(own)
        for name in list(own):
            is_apart = name in _BOOKKEEPING or name in _STAND_INS_FOR_FORWARD or name.startswith("_flatstep")
            if not (is_apart and isinstance(holder, nn.Module)) and (name in also or self._is_read(name)):
                self._value(f"{path}.{name}", own, name, depth, also)
        if cls not in self.classes:
            self.classes.add(cls)
            self._class(cls, self._is_read, depth)

    def _class(self, cls: type, is_wanted: Callable[[str], bool], depth: int) -> None:
        for base in cls.__mro__:
            if base.__module__.startswith(("builtins", "torch.nn.modules.module")):
                continue
            self._sized.append(members := vars(base))
            is_own = _is_users(base)
            for name in filter(is_wanted, members):
                if is_own or isinstance(members[name], (*PLAIN, FunctionType, Tensor)):
                    self._value(f"{base.__name__}.{name}", members, name, depth)

    def _is_read(self, name: str) -> bool:
        return not name.startswith("_") if self._names is None else name in self._names

    def _value(self, path: str, table: Any, key: object, depth: int, also: Collection[str] = ()) -> None:
        """`also` are further names of attributes, which the function that holds this value uses."""
        if path in self._skipped or depth > _DEEPEST:
            return
        value = self._watch(table, key)
        self.places[path] = table, key
        if isinstance(value, PLAIN):
            self.texts[path] = repr(value)
        elif isinstance(value, Tensor):
            if id(value) not in self._seen and not value.is_meta:
                self._contents.append((value, Layout.of(value), data := _bytes(value).clone()))
                self.texts[path] = f"{Layout.of(value)} with the checksum {self._digest(data.cpu())}"
        elif isinstance(value, numpy.ndarray):
            self._arrays.append((value, raw := value.tobytes()))
            self.texts[path] = f"an array of {value.shape} with the checksum {zlib.crc32(raw):08x}"
        elif isinstance(value, FunctionType | MethodType | partial) or _is_builtin(value):
            self.texts[path] = _name_of(value)
            self._function(path, value, depth + 1)
        elif isinstance(value, staticmethod | classmethod | property):
            self._function(path, value.fget if isinstance(value, property) else value.__func__, depth + 1)
        elif isinstance(value, type):
            self.texts[path] = value.__qualname__
            if id(value) not in self._seen and _is_users(value):
                self._seen[id(value)] = value
                self._class(value, lambda name: not name.startswith("_") or name in (*also, *_RUN_BY_PYTHON), depth + 1)
        elif isinstance(value, GENERATORS):
            self._outside.append((read := partial(pickle.dumps, value), state := read()))
            self.texts[path] = f"a random generator with the checksum {zlib.crc32(state):08x}"
        elif isinstance(value, set | frozenset):
            self._sized.append(value)
            self.texts[path] = repr(sorted(repr(item) for item in value if isinstance(item, PLAIN)))
        elif isinstance(value, dict | list | tuple | deque):
            self.texts[path] = f"a collection of {len(value)}"
            self._sized.append(value)
            for item in list(value) if isinstance(value, dict) else range(len(value)):
                if all(isinstance(part, PLAIN) for part in (item if isinstance(item, tuple) else [item])):
                    self._value(f"{path}[{item!r}]", value, item, depth + 1, also)
        elif id(value) not in self._seen and _holds_settings(value):
            self._seen[id(value)] = value
            self._object(path, value, depth + 1, also)
            for name in ("training", "_buffers", "_modules") if isinstance(value, nn.Module) else ():
                self._value(f"{path}.{name}", vars(value), name, depth + 1)  # it is no part of the model

    def _function(self, path: str, function: Any, depth: int) -> None:
        if isinstance(function, partial):
            self._function(path, function.func, depth)
            for table, keys in ((function.args, range(len(function.args))), (function.keywords, function.keywords)):
                for key in keys:
                    self._value(f"argument {key} of {path}", table, key, depth)
        elif isinstance(function, MethodType):
            self._function(path, function.__func__, depth)
            self._value(f"the owner of {path}", (function.__self__,), 0, depth)
        elif isinstance(function, FunctionType):
            self.code[path] = function.__code__
            if id(function) not in self._seen:
                self._seen[id(function)] = function
                self._variables(path, function, depth)
        elif function is not None and not _is_builtin(function):
            self._value(path, (function,), 0, depth)

    def _variables(self, path: str, function: FunctionType, depth: int) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, map(_Cell, function.__closure__ or ()), strict=True))
        if is_installed(code.co_filename):  # a decorator of a library may still hold a function of the user's
            for name, cell in cells.items():
                if cell.is_set and isinstance(cell[name], FunctionType):
                    self._function(f"{name} in {code.co_qualname}", cell[name], depth + 1)
            return
        self.texts[f"{CODE_OF}{path} in Python {_PYTHON}"] = (
            f"one with the checksum {zlib.crc32(text_of(code).encode()):08x}"
        )
        global_names, attributes = loaded(code, "LOAD_GLOBAL"), loaded(code, "LOAD_ATTR")
        for name, cell in cells.items():
            if cell.is_set:
                self._value(f"{name} in {code.co_qualname}", cell, name, depth, attributes)
        for name in filter(function.__globals__.__contains__, global_names):
            self._value(f"{name} in {code.co_qualname}", function.__globals__, name, depth, attributes)

    def _watch(self, table: Any, key: object) -> Any:
        self._entries.append((table, key))
        return table[key]


class _Cell:
    """A variable of a closure, to be read and written as an entry of a dict is."""

    def __init__(self, cell: CellType) -> None:
        self._cell, self.is_set = cell, cell != CellType()

    def __getitem__(self, _: str) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, _: str, value: object) -> None:
        self._cell.cell_contents = value


class _Slots:
    """The attributes of an object that has no `__dict__`, to be used as that would be."""

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._names = [name for base in type(holder).__mro__ for name in vars(base).get("__slots__", ())]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if hasattr(self._holder, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._holder, name)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._holder, name, value)


def path_of_variable(name: str) -> str:
    return f"The variable {name}"


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def _contents(file: str) -> bytes | None:
    return Path(file).read_bytes() if Path(file).is_file() else None


def _is_builtin(value: object) -> bool:
    return isinstance(value, type(len))


def _name_of(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return str(getattr(function, "__name__", type(function).__name__))


def is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES) or home.owns(file) or "-packages/" in file


def _is_users(cls: type) -> bool:
    """Whether it is no part of Python or of an installed library."""
    module = sys.modules.get(cls.__module__)
    return (
        not module
        or module.__name__ == "__main__"
        or not is_installed(getattr(module, "__file__", None) or "<built in>")
    )


def _holds_settings(value: object) -> bool:
    """Whether it may be a configuration. A library's module, a logger or a process group is none."""
    if isinstance(value, ModuleType):
        return not is_installed(getattr(value, "__file__", None) or "<built in>")
    is_machinery = type(value).__module__.startswith(("torch.distributed", "logging", "threading"))
    return (
        (hasattr(value, "__dict__") or hasattr(value, "__slots__")) and not is_machinery and not isinstance(value, type)
    )
