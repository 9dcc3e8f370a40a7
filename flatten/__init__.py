"""Turn a workload into rank files, and load them again.

The exports are lazy: the controller imports this package and must not pay for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flatten.errors import FlatstepError

if TYPE_CHECKING:
    from flatten.attaching.in_place import attach, counts
    from flatten.eager.workload import Workload
    from flatten.runtime.loading import load_step, load_workload

__all__ = ["FlatstepError", "Workload", "attach", "counts", "load_step", "load_workload"]

_MODULES = {"Workload": "eager.workload", "load_step": "runtime.loading", "load_workload": "runtime.loading"}
_MODULES |= dict.fromkeys(("attach", "counts"), "attaching.in_place")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"flatten.{_MODULES[name]}"), name)
