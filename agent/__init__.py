"""The loop: propose, apply, judge, record."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flatten.errors import FlatstepError

if TYPE_CHECKING:
    from agent.optimizer import Exhausted, Optimizer
    from agent.run_log import Attempt

__all__ = ["Attempt", "Exhausted", "FlatstepError", "Optimizer"]

_MODULES = {"Attempt": "run_log", "Exhausted": "optimizer", "Optimizer": "optimizer"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"agent.{_MODULES[name]}"), name)
