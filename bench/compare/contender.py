"""The controller's handle on the workers that run one mode."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from flatstep.files.results import Digests
from flatten.control.session import Session

JOB_MODULE = "bench.worker.contender"

_TIMEOUT_S = 3600  # a first step may compile for long


class Step(NamedTuple):
    """What one step took on the slowest and on the fullest rank, and what it gave."""

    seconds: float
    peak_bytes: int
    digests: Digests


class Contender(ExitStack):
    """Fresh workers that run as training would: with the user's caches, and no sandbox."""

    def __init__(self, session: Session, mode: str) -> None:
        super().__init__()
        self._session = session
        self.team = self.enter_context(session.start_rank(f"{JOB_MODULE}:ContenderJob", trusted=True, mode=mode))

    def call(self, method: str, **arguments: Any) -> list[Any]:
        """Run a method of the job on every rank."""
        return self.team.call(method, _TIMEOUT_S, **arguments)

    def load(self, folder: Path) -> None:
        """The workers get a root of their own, in which the rank files of `folder` are the optimized ones."""
        stored = self._session.stored
        files = self._session.read(folder).contents(stored.optimized)
        files[stored.settings_file] = stored.settings_file.read_bytes()
        staged = {str(path.relative_to(stored.root)): data for path, data in files.items()}
        self.call("load", root=str(self.enter_context(self._session.pool.shared(staged))), name=stored.name)

    def step(self, seed: int, lead_in: int = 0) -> Step:
        ranks = self.call("timed_step", seed=seed, lead_in=lead_in)
        seconds, peak_bytes = (max(rank[key] for rank in ranks) for key in ("seconds", "peak_bytes"))
        return Step(seconds, peak_bytes, [rank["digests"] for rank in ranks])

    def release(self) -> int:
        """Free all but the weights. Returns the free bytes on the fullest device."""
        free_bytes: int = min(self.call("release"))
        return free_bytes
