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
from agent.log.events import Judged, Tried
from agent.log.reply_folder import ReplyFolder
from agent.log.run_log import Attempt, RunLog
from bench.gate import Gate, Stale
from bench.options import GateOptions
from bench.result import BYTE_EQUAL, Result, TrialResult
from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from flatstep.files.model_names import locate_model
from flatstep.files.rank_files import RankFiles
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


@dataclass
class Retried:
    """A logged trial, and what came of it this time. It proves too little for another verdict to be a divergence."""

    trial: Tried
    result: TrialResult


def replay(
    log: RunLog, root: Path, options: GateOptions, machines: Machines, say: Say, status: Say = ignore
) -> Iterator[Replayed | Retried]:
    """Apply the logged patches to the logged baseline, judge or try each anew, and follow the logged promotions.

    `root` is where a relative path in the model's name starts. Nothing under it is written.
    """
    started, target = log.started, Target.parse(log.started.target)
    if not (log.folder / "baseline").is_dir():
        raise FlatstepError(f"{log.folder} has lost its baseline/ folder, so it cannot be replayed.")
    if machines.sandbox == "auto":  # the log names the workload's code too
        machines = machines.model_copy(update={"sandbox": "on"})
    try:
        model = locate_model(started.settings.model, root.resolve(), target)
    except FlatstepError as error:
        readme = log.folder / "README.md"
        raise FlatstepError(f"{error} {readme} has more." if readme.exists() else str(error)) from None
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
            for event in log.events:
                if isinstance(event, Tried):
                    yield _tried_again(event, log, session, gate, incumbent)
                if not isinstance(event, Judged):
                    continue
                attempt = log.attempts[event.attempt - 1]
                if attempt.digest is None:  # the reply gave no candidate
                    yield Replayed(attempt, attempt.result)
                    continue
                folder = log.attempt_folder(attempt.number)
                candidate = _patched(session, incumbent, folder, attempt.digest, f"attempt {attempt.number}")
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


def _tried_again(trial: Tried, log: RunLog, session: Session, gate: Gate, incumbent: RankFiles) -> Retried:
    folder = log.trial_folder(trial.trial)
    if trial.result.verdict == "bad_reply" or (folder.read("patch.diff") and not trial.digest):
        return Retried(trial, trial.result)
    candidate = _patched(session, incumbent, folder, trial.digest, f"trial {trial.trial}") if trial.digest else None
    return Retried(trial, gate.try_out(incumbent, candidate, folder.read("snippet.py") or None))


def _patched(session: Session, incumbent: RankFiles, folder: ReplyFolder, digest: str, what: str) -> RankFiles:
    if digest == incumbent.digest:  # a copy that was handed in as it was
        return incumbent
    try:
        candidate = patch_in_worktree(session, incumbent, folder.read("patch.diff"))[0]
    except BadReply as problem:
        raise Diverged(f"The patch of {what} does not apply. {problem}") from None
    if candidate.digest != digest:
        raise Diverged(f"The patch of {what} gives other code than was judged.")
    return candidate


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
