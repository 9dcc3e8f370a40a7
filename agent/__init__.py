"""The loop: propose, apply, judge, record."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flatstep.errors import FlatstepError
from flatstep.home import pin_packages

pin_packages()

if TYPE_CHECKING:
    from agent.choices.limits import Exhausted
    from agent.choices.usage import Usage
    from agent.log.run_log import Attempt
    from agent.optimizer import Optimizer
    from agent.proposing.proposal import Context, Proposal, Proposer

__all__ = ["Attempt", "Context", "Exhausted", "FlatstepError", "Optimizer", "Proposal", "Proposer", "Usage"]

_MODULES = {"Attempt": "log.run_log", "Exhausted": "choices.limits", "Optimizer": "optimizer", "Usage": "choices.usage"}
_MODULES |= dict.fromkeys(["Context", "Proposal", "Proposer"], "proposing.proposal")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"agent.{_MODULES[name]}"), name)
