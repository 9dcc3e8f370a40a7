"""The controller's part: the gate's static check, and then the compilers, on workers that have no GPU."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent.log.events import Choices
from agent.precheck.sources import KernelSource, kernel_sources
from bench.gate import static_check
from bench.result import Rejection
from flatstep.files.rank_files import RankFiles, kit_name
from flatstep.files.target import Target
from flatten.control.launcher import Say
from flatten.workers.pool import Pool, Sandbox
from flatten.workers.team import Team, TeamFailure

_JOB = "agent.precheck.job:Builder"
_START_TIMEOUT_S = 300.0
_BUILD_TIMEOUT_S = 300.0
_GROWTH_BYTES = 8 << 30  # NVRTC runs within the worker


@dataclass
class Precheck:
    """Rejects a candidate that could not even be loaded."""

    target: Target
    choices: Choices
    has_halves: bool
    workers: Callable[[], tuple[Pool, Sandbox | None]] | None
    """Called only when there is something to compile. With None, compiling is left to the gate."""
    say: Say

    def check(self, incumbent: RankFiles, candidate: RankFiles) -> None:
        """Raises `Rejection`, with the verdict that the gate would give."""
        static_check.require_acceptable(incumbent, candidate, self.has_halves)
        if not self.workers or kit_name(candidate.name) not in candidate.support:
            return
        proven = kernel_sources(incumbent.text)
        if sources := [each for each in kernel_sources(candidate.text) if each not in proven]:
            pool, sandbox = self.workers()
            files = {str(path): data for path, data in candidate.contents(Path()).items()}
            with pool.shared(files) as folder, pool.fork(sandbox=sandbox, on_device=False) as team:
                if sandbox:
                    team.call("seal", _START_TIMEOUT_S)
                team.use_cache_of(folder)
                machine = {"architecture": self._architecture, "cpu_capability": self._cpu_capability}
                team.call("start", _START_TIMEOUT_S, job=_JOB, kit=str(folder / kit_name(candidate.name)), **machine)
                team.cap_memory(_GROWTH_BYTES)
                for each in sources:
                    self._build(team, each)

    def _build(self, team: Team, source: KernelSource) -> None:
        what, limit_s = f"the library of line {source.line}", self.choices.options.setup_timeout or _BUILD_TIMEOUT_S
        try:
            outcome = team.call("build", limit_s, device_type=source.device_type, text=source.text)[0]
        except TeamFailure as failure:
            raise Rejection(failure.kind, f"While {what} was compiled: {failure}") from None
        if "error" in outcome:
            raise Rejection("crash", f"{outcome['error'].rstrip()}\nThis is in {what}. Nothing was run.")
        if "unable" in outcome:
            self.say(f"A kernel source cannot be compiled ahead, so it is left to the gate. {outcome['unable'][:300]}")

    @property
    def _architecture(self) -> str:
        """As `CudaLibrary` names it on the card itself. It is empty for any other hardware."""
        found = re.search(r"-sm(\d+)(\d)$", self.target.hardware)
        return f"sm_{found[1]}{found[2]}{'a' if found[1] == '9' else ''}" if found else ""

    @property
    def _cpu_capability(self) -> str:
        return str(self.choices.conditions.get("cpu_capability"))
