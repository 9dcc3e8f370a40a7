"""The `flatstep` command, and the way in for its workers.

The packages have plain names, which a user's project may well have too. So they are loaded from beside this file.
"""

import importlib.util
import runpy
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parent
PACKAGES = ("flatten", "bench", "agent")


def is_ours(name: str) -> bool:
    """Of a package that has been imported."""
    file = getattr(sys.modules[name], "__file__", None)
    return bool(file) and Path(str(file)).resolve() == HOME / name / "__init__.py"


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


def main() -> None:
    sys.modules.setdefault("flatstep", sys.modules[__name__])
    pin_packages()
    if sys.argv[1:2] == ["-m"]:  # as Python's own flag
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        importlib.import_module("agent.commands.main").main()


if __name__ == "__main__":
    main()
