"""Make a PyTorch training step faster without changing one bit of its result.

This package holds all that a training script imports. Its names are lazy, since the commands must not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flatstep.errors import FlatstepError

if TYPE_CHECKING:
    from agent import Optimizer
    from flatstep.training.attaching.in_place import attach, counts
    from flatstep.training.runtime.loading import load_step, load_workload
    from flatstep.workloads.workload import Workload

__all__ = ["FlatstepError", "Optimizer", "Workload", "attach", "counts", "load_step", "load_workload"]
__version__ = "0.1.0"

_MODULES = {"Optimizer": "agent", "Workload": "flatstep.workloads.workload"}
_MODULES |= dict.fromkeys(("attach", "counts"), "flatstep.training.attaching.in_place")
_MODULES |= dict.fromkeys(("load_step", "load_workload"), "flatstep.training.runtime.loading")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "Optimizer":
        import_module("flatstep.home").pin_packages()
    return getattr(import_module(_MODULES[name]), name)
