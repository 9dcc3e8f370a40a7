"""Let a workload import its project's own `bench` or `agent`, although flatstep has packages of those names."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from flatstep import home

_theirs: dict[str, ModuleType] = {}


class _Finder:
    def __init__(self, folder: Path) -> None:
        places = (each for each in (str(Path.cwd()), *sys.path) if Path(each).resolve() != home.HOME)
        path = [str(folder), *places]
        specs = {name: PathFinder.find_spec(name, path) for name in ("bench", "agent")}
        # One that the program has imported by itself needs no help.
        self.specs = {n: spec for n, spec in specs.items() if spec and (n not in sys.modules or home.is_ours(n))}

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return self.specs.get(name)

    def take_out(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self.specs}


@contextmanager
def own_imports(folder: Path) -> Iterator[None]:
    """Within this, those names mean the user's modules. What imported them keeps them afterwards."""
    finder = _Finder(folder)
    ours = finder.take_out()
    sys.modules.update({name: each for name, each in _theirs.items() if name.partition(".")[0] in finder.specs})
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if ours:
            _theirs.update(finder.take_out())
            sys.modules.update(ours)


def keep_own_imports(folder: Path) -> None:
    """In a worker: from now on, an `import` of those names outside flatstep gives the user's, even inside a step."""
    names, plain_import = _Finder(folder).specs.keys(), builtins.__import__
    found: dict[tuple[str, ...], ModuleType] = {}

    def own_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        package = (globals or {}).get("__package__") or ""
        absolute = resolve_name("." * level + name, package) if level and package else name
        if absolute.partition(".")[0] not in names or home.owns((globals or {}).get("__file__") or ""):
            return plain_import(name, globals, locals, fromlist, level)
        if (key := (absolute, *(fromlist or ()))) not in found:  # swapping modules in each step would slow eager
            with own_imports(folder):
                builtins.__import__ = plain_import
                try:
                    found[key] = plain_import(name, globals, locals, fromlist, level)
                finally:
                    builtins.__import__ = own_import
        return found[key]

    if names:
        builtins.__import__ = own_import
