"""Where flatstep's code lies.

The three packages beside this one have plain names, which a user's project may well have too. So they are loaded by
their paths.
"""

import importlib.util
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parents[1]
PACKAGES = ("flatstep", "flatten", "bench", "agent")


def is_ours(name: str) -> bool:
    """Whether the package that has been imported under this name is flatstep's own."""
    file = getattr(sys.modules[name], "__file__", None)
    return bool(file) and Path(str(file)).resolve() == HOME / name / "__init__.py"


def owns(file: str) -> bool:
    return file.startswith(tuple(f"{HOME / package}/" for package in PACKAGES))


def pin_packages() -> None:
    for name in PACKAGES:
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
