"""Make a PyTorch training step faster without changing one bit of its result.

This module has the library's main names and the `flatstep` command, and is the way in for the workers.
The packages behind it have plain names, which a user's project may well have too, so they are loaded from beside it.
"""

import importlib.util
import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent import Optimizer
    from flatten import FlatstepError, Workload, attach, counts, load_step, load_workload

__all__ = ["FlatstepError", "Optimizer", "Workload", "attach", "counts", "load_step", "load_workload"]
__version__ = "0.1.0"

HOME = Path(__file__).resolve().parent
PACKAGES = ("flatten", "bench", "agent")


def __getattr__(name: str) -> Any:
    """Only the package that has the name is loaded, so a training script may have its own `agent` and `bench`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    pin_packages(PACKAGES if name == "Optimizer" else ("flatten",))
    return getattr(sys.modules["agent" if name == "Optimizer" else "flatten"], name)


def is_ours(name: str) -> bool:
    """Of a package that has been imported."""
    file = getattr(sys.modules[name], "__file__", None)
    return bool(file) and Path(str(file)).resolve() == HOME / name / "__init__.py"


def owns(file: str) -> bool:
    return file.startswith(tuple(f"{HOME / package}/" for package in PACKAGES))


def pin_packages(names: tuple[str, ...] = PACKAGES) -> None:
    for name in names:
        if name not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, HOME / name / "__init__.py")
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        elif not is_ours(name):
            raise ImportError(
                f"flatstep has a package called {name}, and this program has already imported {sys.modules[name]}. "
                "Use the flatstep command, or import that module under another name."
            )


def main() -> None:
    sys.modules.setdefault("flatstep", sys.modules[__name__])
    pin_packages()
    if sys.argv[1:2] == ["-m"]:  # as Python's own flag
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif sys.argv[1:] == ["--version"]:
        print(f"flatstep {__version__}")
    else:
        importlib.import_module("agent.commands.main").main()


if __name__ == "__main__":
    main()
