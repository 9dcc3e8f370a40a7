"""Ask for a run's next replies away from its card. It takes the run's folder, and nothing else of the workload."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from agent.attempts.applying import candidate_of, check_before_rewrite, files_after, rejection_of
from agent.attempts.history import History
from agent.choices.limits import Exhausted
from agent.choosing import Chosen, asking_keywords
from agent.llm import providers
from agent.llm.edits import BadReply
from agent.llm.facts import facts_of
from agent.llm.prompt import Prompter
from agent.llm.proposer import LLM
from agent.llm.providers.retrying import Retrier
from agent.log.events import Event, Judged, Received, Resumed, Stopped, Surveyed
from agent.log.own_runs import note_as_own
from agent.log.run_lock import lock_run
from agent.log.run_log import RunLog
from agent.precheck.checker import Precheck
from agent.proposing.budget import Guard
from agent.proposing.inbox import Inbox
from agent.proposing.proposal import Context
from bench.decision import PromotionRule
from bench.result import Rejection
from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import RankFiles, manifest_name
from flatstep.files.stored import StoredWorkload
from flatstep.files.target import Target
from flatten.control.launcher import Say
from flatten.control.sandboxing import require_sandbox_here, sandbox_without_workload
from flatten.store.redaction import redact_typed
from flatten.workers.pool import Pool, Sandbox


class _NeedsTheCard(Exception):
    """The reply calls a built-in rewrite, which runs the file."""


def ask(folder: Path, flags: dict[str, Any], say: Say, status: Say, on_event: Callable[[Event], None]) -> RunLog:
    """Replies that cannot be applied or compiled become attempts with their verdicts. The others are left waiting."""
    start, machines = time.monotonic(), Machines().taking(flags)
    with ExitStack() as stack:
        stack.callback(lock_run(folder).release)
        log = RunLog.open(folder)
        log.on_event = on_event
        keywords = asking_keywords(log, flags)
        chosen = Chosen.from_flags(keywords.pop("llm", None), keywords.pop("base_url", None), keywords, needs_key=True)
        if chosen.llm == providers.NONE:
            raise FlatstepError("There is no LLM to ask. Give --llm, or set a provider's API key.")
        provider = chosen.connect()
        if machines.sandbox != "off":
            require_sandbox_here()
        incumbent, manifest = _incumbent(log), Manifest.read(log.baseline / manifest_name(log.started.name))
        prompter = _prompter(log, manifest, chosen, say)
        if log.profile_of(incumbent) is None:
            say("The run ended before its last promotion was profiled, so the prompt has no profile")
        say(redact_typed(f"Asking for {log.started.name} on {log.started.target}. LLM: {chosen.llm}"))
        unchanged = {name: getattr(log.choices, name) for name in ("rewrites", "nodes", "conditions")}
        log.append(Resumed(**chosen.logged(), **unchanged))
        note_as_own(log)
        Inbox(log).recover()

        @cache
        def workers() -> tuple[Pool, Sandbox | None]:
            pool = stack.enter_context(Pool(Target("cpu"), threads=1))
            return pool, sandbox_without_workload(pool, machines)

        guard = Guard(log, chosen.tariff, start, has_llm=True)
        llm = LLM(Retrier(redact_typed(chosen.llm), provider, chosen.llm_options.retries, say), prompter, guard)
        stack.callback(llm.stop)
        reason = "The replies are in."
        try:
            guard.check(chosen.limits, is_counted=True)
            llm.ask(Context(incumbent, log, status))
            llm.wait(for_all=True)
        except Exhausted as limit:
            reason = f"No reply was added. {limit}"
        precheck = Precheck(Target.parse(log.started.target), log.choices, bool(manifest.halves), workers, say)
        for received in (each for each in log.waiting if not each.is_trial):
            status(f"Checking a reply: {received.idea}")
            _screen(log, incumbent, received, precheck)
        log.append(Stopped(reason=reason))
        with suppress(Exhausted):
            llm.raise_failure()
    return log


def _incumbent(log: RunLog) -> RankFiles:
    last = log.attempts[-1] if log.attempts else None
    if log.awaiting_verdict() or (last and last.verdict == "faster" and not last.promoted):
        raise FlatstepError(f"{log.folder} stopped in the middle of an attempt. {_visit(log)}")
    baseline = RankFiles.read(log.baseline, log.started.name, Target.parse(log.started.target).world_size)
    try:
        incumbent = files_after(log, log.promotions, baseline)
    except BadReply as problem:
        raise FlatstepError(f"A promoted patch in {log.folder} no longer applies. {problem}") from None
    if incumbent.digest != log.incumbent_digest:
        raise FlatstepError(f"The baseline and the patches in {log.folder} do not give the code that was promoted.")
    return incumbent


def _prompter(log: RunLog, manifest: Manifest, chosen: Chosen, say: Say) -> Prompter:
    if not (machine := next((each for each in reversed(log.events) if isinstance(each, Surveyed)), None)):
        raise FlatstepError(f"The log of {log.folder} lacks the facts about its machine. {_visit(log)}")
    started, gate = log.started, log.choices.options
    stored = StoredWorkload(log.folder.parent.parent, Target.parse(started.target), started.name, started.settings)
    facts = facts_of(
        stored, manifest, log.choices.conditions, PromotionRule(gate.promote_runs, gate.min_speedup), machine
    )
    history = History(stored, log.folder, log.carrying.generation if log.carrying else "")
    earlier, options = history.earlier_attempts, chosen.completed_llm_options()
    return Prompter(facts, say, earlier, chosen.templates, options, log.profile_of, history.left_behind)


def _visit(log: RunLog) -> str:
    return f"First run this on the run's own machine: flatstep loop --resume runs/{log.folder.name} --llm none"


def _screen(log: RunLog, incumbent: RankFiles, received: Received, precheck: Precheck) -> None:
    """Give the reply its verdict, if that takes no card."""

    def call_rewrite(base: RankFiles, edited: RankFiles, name: str, _arguments: dict[str, Any]) -> str:
        check_before_rewrite(base, edited, name, precheck.check)
        raise _NeedsTheCard

    inbox, number, candidate = Inbox(log), log.next_number, None
    try:
        candidate = candidate_of(log, incumbent, received, inbox.folder(received.reply).read("reply.md"), call_rewrite)
        precheck.check(incumbent, candidate)
        return
    except _NeedsTheCard:
        return
    except BadReply as problem:
        result = rejection_of(problem, log, number, incumbent).result()
    except Rejection as rejection:
        result = rejection.result()
    if candidate:
        log.write(number, "patch.diff", incumbent.diff(candidate))
    inbox.take(received)
    log.append(Judged(attempt=number, result=result, digest=candidate.digest if candidate else None))
