"""The run into which the desk logs. One run goes on for as long as nothing else changes the files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from agent.attempts.file_mfu import with_known_mfu
from agent.attempts.history import runs_of
from agent.choices.limits import Limits
from agent.choices.options import LLMOptions
from agent.llm.facts import survey_machine
from agent.llm.providers import NONE
from agent.log.events import Limited, Measured
from agent.log.own_runs import is_own, note_as_own
from agent.log.run_lock import lock_run
from agent.log.run_log import COMMAND_LINE, RunLog
from bench.gate import Gate
from bench.options import GateOptions
from flatstep.files.rank_files import RankFiles
from flatten.control.session import Session


@contextmanager
def journal(session: Session, gate: Gate, options: GateOptions, incumbent: RankFiles) -> Iterator[RunLog]:
    stored = session.stored
    latest = next((log for log in runs_of(stored, None) if log.folder.name[0].isdigit()), None)  # as its date
    with ExitStack() as stack:
        if latest and _can_go_on(latest, gate, options, incumbent):
            stack.callback(lock_run(latest.folder).release)
            yield latest
            return
        opening = with_known_mfu(gate.opening, stored, incumbent)
        log = RunLog.create(stored.root / "runs")
        stack.callback(lock_run(log.folder).release)
        choices: dict[str, Any] = {"llm": NONE, "base_url": None, "llm_options": LLMOptions(), "limits": Limits()}
        choices |= {"rewrites": False, "options": options, "nodes": stored.machines}
        log.start(stored, session.read(stored.flattened), incumbent, choices | {"conditions": gate.survey.conditions})
        note_as_own(log)
        log.append(survey_machine(gate))
        log.append(Measured(when="opening", result=opening))
        yield log


def _can_go_on(log: RunLog, gate: Gate, options: GateOptions, incumbent: RankFiles) -> bool:
    sources = {each.source for each in log.attempts} | {each.source for each in log.trials}
    is_ours = sources == {COMMAND_LINE} and not any(isinstance(each, Limited) for each in log.events)
    is_whole = not log.unjudged and all(each.promoted for each in log.attempts if each.verdict == "faster")
    is_current = (log.incumbent_digest, log.choices.rules) == (incumbent.digest, (options, gate.survey.conditions))
    return is_ours and is_whole and is_current and is_own(log, log.choices)
