"""What has been tried on a workload, in this run and in earlier ones."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from agent.llm.edits import BadReply, apply_reply
from agent.log.events import Carried
from agent.log.run_log import Attempt, RunLog
from bench.result import Result
from flatstep.errors import FlatstepError
from flatstep.files.rank_files import RankFiles
from flatstep.files.stored import StoredWorkload
from flatten.control.baseline import generation_of

_RUNS_READ = 50


class History:
    """A workload's earlier runs."""

    def __init__(self, stored: StoredWorkload, own_folder: Path | None, generation: str | None = None) -> None:
        """`generation` stands in for that of the workload's files, where those are not at hand."""
        self._runs = list(runs_of(stored, own_folder))[::-1]
        self.earlier_attempts = [each for log in self._runs for each in log.attempts if not each.is_built_in]
        """The LLMs' attempts in earlier runs, the oldest first."""
        self.generation = generation_of(stored) if generation is None else generation

    def has_carried(self) -> bool:
        """Whether a run has tried every inherited patch on this baseline, and chance decided none of them."""
        for log in self._runs:
            if log.carrying and log.carrying.generation == self.generation:
                deciding = [log.attempts[each.attempt - 1] for each in log.carried.values() if each.attempt]
                is_unsure = any(each.verdict == "timeout" or log.is_noisy_gain(each) for each in deciding)
                if len(log.carried) == len(log.carrying.patches) and not is_unsure:
                    return True
        return False

    def left_behind(self, log: RunLog) -> list[Carried]:
        """The patches that did not hold on this baseline. After one run with an LLM, they lose their diffs."""
        found: dict[tuple[str, int], Carried] = {}
        for run in (*sorted(self._runs, key=lambda run: run.started.time), log):
            if run.carrying and run.carrying.generation == self.generation:
                found |= {run.carrying.patches[number - 1].key: each for number, each in sorted(run.carried.items())}
            if run is not log and not all(attempt.is_built_in for attempt in run.attempts):
                found = {key: each.model_copy(update={"diff": ""}) for key, each in found.items()}
        return [each for each in found.values() if not each.held]

    def repeated(self, log: RunLog, candidate: RankFiles) -> Result | None:
        """The rejection that this code has already had against today's incumbent, under today's rules."""
        question = (log.choices.rules, log.incumbent_digest, candidate.digest)
        for run in (log, *reversed(self._runs)):
            for attempt in run.attempts if run.started.settings == log.started.settings else ():
                if (attempt.rules, attempt.reference, attempt.digest) == question and _stands(attempt, log, run is log):
                    where = f"attempt {attempt.number}" + (f" of run {run.folder.name}" if run is not log else "")
                    feedback = f"This is the code of {where}, so it was not benchmarked again. {attempt.feedback}"
                    return attempt.result.model_copy(update={"feedback": feedback})
        return None


def _stands(attempt: Attempt, log: RunLog, is_of_this_run: bool) -> bool:
    """Whether a verdict may be used again. A new run tries again what a busy machine may have decided."""
    if log.is_noisy_gain(attempt):
        # The rewrites ask for one second opinion. An LLM could ask until luck gave it a promotion.
        return is_of_this_run and not (attempt.is_rewrite and log.unjudged and log.unjudged.source == attempt.source)
    return attempt.verdict not in (("faster",) if is_of_this_run else ("faster", "timeout", "over_memory"))


def runs_of(stored: StoredWorkload, own_folder: Path | None) -> Iterator[RunLog]:
    """The newest first. One that cannot be read is no reason to stop another."""
    found = 0
    for file in sorted(stored.root.glob("runs/*/events.jsonl"), reverse=True):
        with contextlib.suppress(FlatstepError, OSError):
            started = RunLog.open(file.parent, first_line_only=True).started
            if (started.target, started.name) == (str(stored.target), stored.name) and not (
                own_folder and file.parent.samefile(own_folder)
            ):
                yield RunLog.open(file.parent)
                found += 1
        if found == _RUNS_READ:
            return


def before_and_after(log: RunLog, number: int, is_trial: bool = False) -> tuple[str, str]:
    """Rank 0's code as attempt or trial `number` found it, and as its edits left it. Raises `BadReply`."""
    what = f"{'trial' if is_trial else 'attempt'} {number}"
    if not 1 <= number <= len(log.trials if is_trial else log.attempts):
        raise BadReply(f"This run has no {what} to build on.")
    if is_trial:
        patch, promotions = log.trial_folder(number).read("patch.diff"), log.trials[number - 1].promotions
    else:
        patch, promotions = log.patch(number), sum(attempt.promoted for attempt in log.attempts[: number - 1])
    if not patch:
        raise BadReply(f"No edit of {what} applied, so there is nothing to build on.")
    files = next(islice(promoted_files(log), promotions, None))
    return files.sources[0], apply_reply(files, patch).sources[0]


def promoted_files(log: RunLog) -> Iterator[RankFiles]:
    """Rank 0's file as the run found it, and after each promotion."""
    files = RankFiles.read(log.baseline, log.started.name, 1)
    yield files
    for attempt in log.attempts:
        if attempt.promoted:
            files = replace(apply_reply(files, log.patch(attempt.number)), header=f"{attempt.header}\n{files.header}")
            yield files
