"""Run a trial, and log it."""

from dataclasses import dataclass
from typing import Any

from agent.attempts.applying import CallRewrite, candidate_of
from agent.llm.edits import BadReply, NoEdits, split_snippet
from agent.log.events import Received, Tried
from agent.log.run_log import RunLog
from agent.precheck.checker import Precheck
from agent.proposing.inbox import Inbox
from bench.gate import Gate
from bench.result import Rejection, TrialResult
from flatstep.files.rank_files import RankFiles


@dataclass
class Trials:
    """Runs the trials that replies ask for. A reply waits in the inbox until its trial is logged, so none is lost."""

    gate: Gate
    log: RunLog
    precheck: Precheck

    def run(self, received: Received, incumbent: RankFiles, call_rewrite: CallRewrite) -> None:
        inbox, candidate = Inbox(self.log), None
        edits, snippet = split_snippet(inbox.folder(received.reply).read("reply.md"))
        try:
            candidate = candidate_of(self.log, incumbent, received, edits, call_rewrite)
            self.precheck.check(incumbent, candidate)
            result = self.gate.try_out(incumbent, candidate, snippet)
        except (BadReply, Rejection) as problem:
            if snippet and isinstance(problem, NoEdits):
                result = self.gate.try_out(incumbent, None, snippet)
            else:
                result = TrialResult(verdict=problem.verdict, feedback=str(problem))
            edited = candidate or getattr(problem, "rest", None)
        else:
            edited = candidate
        with inbox.moving(received, self.log.trial_folder(len(self.log.trials) + 1)):
            fields = received.model_dump(include={"reply", "source", "idea"})
            log_trial(self.log, incumbent, edited, snippet, result, digest=candidate and candidate.digest, **fields)


def log_trial(
    log: RunLog, incumbent: RankFiles, edited: RankFiles | None, snippet: str | None, result: TrialResult, **fields: Any
) -> None:
    """`fields` are the rest of its `Tried` line."""
    folder = log.trial_folder(number := len(log.trials) + 1)
    folder.write("patch.diff", incumbent.diff(edited) if edited else "")
    folder.write("snippet.py", snippet or "")
    log.append(Tried(trial=number, promotions=log.promotions, result=result, **fields))
