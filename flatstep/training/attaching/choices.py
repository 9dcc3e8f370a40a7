"""What one call of `attach` has settled, for all that works for it."""

from dataclasses import dataclass, field
from pathlib import Path

from flatstep.training.attaching.forecast import Outlook
from flatstep.training.runtime.ledger import Ledger


@dataclass(frozen=True)
class Choices:
    """Sharded blocks share their model's."""

    root: Path
    name: str | None
    ledger: Ledger
    must_record: bool
    """Whether to record even where there are files, in their workload's place."""
    may_record: bool = True
    outlook: Outlook = field(default_factory=Outlook)
