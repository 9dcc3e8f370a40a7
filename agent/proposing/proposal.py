"""What a proposer is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from agent.choices.usage import Usage
from agent.log.run_log import Attempt, RunLog
from flatstep.files.manifest import Origin
from flatstep.files.rank_files import RankFiles


@dataclass(frozen=True)
class Context:
    """What a proposer may look at."""

    incumbent: RankFiles
    """Its `text` is rank 0's file."""
    log: RunLog
    status: Callable[[str], None]
    """Says what is going on just now."""
    prompt: Callable[[], str] = str
    """Makes the prompt that an LLM would get."""

    @property
    def attempts(self) -> list[Attempt]:
        return self.log.attempts


@dataclass(frozen=True)
class Proposal:
    """A reply with edits, and where it came from."""

    reply: str
    """Text with edits to rank 0's file, in any of the forms that `agent.llm.edits` reads."""
    source: str = "own"
    idea: str | None = None
    """Default: the reply's `Idea:` line."""
    problem: str | None = None
    """Why the reply must not be applied."""
    usage: Usage | None = None
    origin: Origin | None = None
    """Of patches that are carried over from earlier files."""


class Proposer(Protocol):
    """Anything that offers patches: the built-in rewrites, an LLM, or code of your own."""

    def propose(self, context: Context) -> Proposal | str | None:
        """A string is a reply. None once there is nothing left to propose."""
