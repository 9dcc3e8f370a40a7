"""Let a workload import its project's own `bench` or `agent`, although flatstep has packages of those names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import flatstep

_theirs: dict[str, ModuleType] = {}


class _Finder:
    def __init__(self, folder: Path) -> None:
        path = [str(folder), *(each for each in sys.path if Path(each).resolve() != flatstep.HOME)]
        specs = {name: PathFinder.find_spec(name, path) for name in ("bench", "agent")}
        # One that the program has imported by itself needs no help.
        self.specs = {n: spec for n, spec in specs.items() if spec and (n not in sys.modules or flatstep.is_ours(n))}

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
