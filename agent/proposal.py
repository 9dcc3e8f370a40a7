"""What a proposer is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from agent.run_log import RunLog
from flatten.rank_files import RankFiles


@dataclass(frozen=True)
class Context:
    incumbent: RankFiles
    log: RunLog
    status: Callable[[str], None]
    """Says what is going on just now."""


@dataclass(frozen=True)
class Proposal:
    reply: str
    """Text with edits to rank 0's file, in any of the forms that `agent.edits` reads."""
    source: str
    idea: str
    problem: str | None = None
    """Why the reply must not be applied."""
    input_tokens: int | None = None
    output_tokens: int | None = None


class Proposer(Protocol):
    def propose(self, context: Context) -> Proposal | None:
        """None once there is nothing left to propose."""
