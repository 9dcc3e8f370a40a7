"""What a command asks of the desk, and what it gets back."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from bench.options import GateOptions
from flatstep.files.machines import Machines
from flatstep.files.settings import Settings
from flatstep.files.stored import StoredWorkload
from flatstep.files.target import Target


class Setting(BaseModel):
    """All that a desk is opened with."""

    root: Path
    target: str
    name: str
    settings: Settings
    machines: dict[str, Any]
    """All fields of `Machines`, which would leave the sandbox's out of its own JSON."""
    options: GateOptions

    @classmethod
    def of(cls, stored: StoredWorkload, options: GateOptions) -> "Setting":
        own = {"target": str(stored.target), "machines": dict(stored.machines), "options": options}
        return cls.model_validate(vars(stored) | own)

    @property
    def stored(self) -> StoredWorkload:
        return StoredWorkload(self.root, Target.parse(self.target), self.name, self.settings, Machines(**self.machines))


class Order(BaseModel):
    """One command's work."""

    do: Literal["brief", "try", "judge", "promote"]
    idea: str = ""
    candidate: str | tuple[str, ...] | None = None
    """An edited copy of rank 0's code, or each rank's own."""
    snippet: str | None = None


class Answer(BaseModel):
    """How an order has ended."""

    text: str
    fields: dict[str, Any]
    """For `--json`."""
    status: int = 0
