"""The loop: propose, apply, judge, record."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import flatstep

flatstep.pin_packages()

from flatten.errors import FlatstepError  # noqa: E402

if TYPE_CHECKING:
    from agent.limits import Exhausted
    from agent.optimizer import Optimizer
    from agent.proposal import Context, Proposal, Proposer
    from agent.run_log import Attempt
    from agent.usage import Usage

__all__ = ["Attempt", "Context", "Exhausted", "FlatstepError", "Optimizer", "Proposal", "Proposer", "Usage"]

_MODULES = {"Attempt": "run_log", "Exhausted": "limits", "Optimizer": "optimizer", "Usage": "usage"}
_MODULES |= dict.fromkeys(["Context", "Proposal", "Proposer"], "proposal")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"agent.{_MODULES[name]}"), name)
