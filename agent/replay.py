"""Run a logged run again with no LLM, in a scratch repository."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from agent.attempts.patching import patch_in_worktree
from agent.llm.edits import BadReply
from agent.log.run_log import Attempt, RunLog
from bench.gate import Gate, Stale
from bench.options import GateOptions
from bench.result import BYTE_EQUAL, Result
from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from flatstep.files.model_names import locate_model
from flatstep.files.stored import StoredWorkload
from flatstep.files.target import Target
from flatten.control.launcher import Say, ignore
from flatten.control.session import Session
from flatten.kit.library import cpu_info

_CAPABILITY = "ATEN_CPU_CAPABILITY"


@dataclass
class Replayed:
    """A logged attempt, and what came of it this time."""

    attempt: Attempt
    result: Result
    divergence: str | None = None
    """How the code or its bits differ from the log. Timings never make a divergence."""


def replay(
    log: RunLog, root: Path, options: GateOptions, machines: Machines, say: Say, status: Say = ignore
) -> Iterator[Replayed]:
    """Apply the logged patches to the logged baseline, judge each anew, and follow the logged promotions.

    `root` is where a relative path in the model's name starts. Nothing under it is written.
    """
    started, target = log.started, Target.parse(log.started.target)
    if not (log.folder / "baseline").is_dir():
        raise FlatstepError(f"{log.folder} has lost its baseline/ folder, so it cannot be replayed.")
    if machines.sandbox == "auto":  # the log names the workload's code too
        machines = machines.model_copy(update={"sandbox": "on"})
    model = locate_model(started.settings.model, root.resolve(), target)
    with tempfile.TemporaryDirectory(prefix="flatstep-replay-") as scratch, _as_logged(log, say):
        settings = started.settings.model_copy(update={"model": model})
        stored = StoredWorkload(Path(scratch).resolve(), target, started.name, settings, machines)
        shutil.copytree(log.folder / "baseline", stored.folder)
        with Session(stored, say, Gate.PRELOADS, own_repository=True, project=root.resolve(), status=status) as session:
            incumbent = session.read(stored.optimized)
            session.repository.commit(incumbent.contents(stored.optimized), "The logged baseline")
            if incumbent.digest != started.digest:
                raise Diverged("The baseline is not the one that the run started from.")
            try:
                gate = Gate(session, options)
            except Stale as stale:
                raise (Diverged if stale.is_mismatch else FlatstepError)(stale.finding) from None
            results: dict[tuple[str, str], Result] = {}
            for attempt in log.attempts:
                if attempt.digest is None:  # the reply gave no candidate
                    yield Replayed(attempt, attempt.result)
                    continue
                try:
                    candidate = patch_in_worktree(session, incumbent, log.patch(attempt.number))[0]
                except BadReply as problem:
                    raise Diverged(f"The patch of attempt {attempt.number} does not apply. {problem}") from None
                if candidate.digest != attempt.digest:
                    raise Diverged(f"The patch of attempt {attempt.number} gives other code than was judged.")
                pair = (incumbent.digest, candidate.digest)
                result = results[pair] = results.get(pair) or gate.judge(incumbent, candidate)
                yield Replayed(attempt, result, _divergence(attempt.result, result))
                if attempt.promoted and result.verdict not in BYTE_EQUAL:
                    stop = Diverged if result.verdict == "mismatch" else FlatstepError
                    raise stop(
                        f"Attempt {attempt.number} was promoted, and now stops the replay as {result.verdict}.\n"
                        f"{result.feedback}"
                    )
                if attempt.promoted:
                    incumbent = replace(candidate, header=f"{attempt.header}\n{incumbent.header}")
                    incumbent.write(stored.optimized)  # so that later candidates start from its built kernels


@contextmanager
def _as_logged(log: RunLog, say: Say) -> Iterator[None]:
    """Kernels follow ATen's vectors, so a run that was made with AVX2 is replayed with AVX2 on a wider CPU too."""
    is_wider = log.started.conditions["cpu_capability"] == "AVX2" and "avx512f" in cpu_info("flags").split()
    if narrows := is_wider and _CAPABILITY not in os.environ:
        say(f"Setting {_CAPABILITY}=avx2, as on the run's machine")
        os.environ[_CAPABILITY] = "avx2"
    try:
        yield
    finally:
        if narrows:
            del os.environ[_CAPABILITY]


class Diverged(Exception):
    """The logged files do not give the logged code or its bits, so the replay cannot go on."""


def _divergence(old: Result, new: Result) -> str | None:
    if old.verdict in BYTE_EQUAL and new.verdict == "mismatch":
        return f"it was byte-equal, and now: {new.feedback}"
    if old.verdict == "mismatch" and new.verdict in BYTE_EQUAL:
        return "it was a mismatch, and now it is byte-equal"
    return None
