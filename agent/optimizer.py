"""The loop."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from agent.attempts.applying import candidate_of, check_before_rewrite, rejection_of
from agent.attempts.file_mfu import with_known_mfu
from agent.attempts.history import History
from agent.attempts.patching import patch_in_worktree, through_worktree
from agent.attempts.profiler import Profiler
from agent.choices.limits import DEFAULT_BUDGET, Exhausted, Limits
from agent.choosing import Chosen, require_no_redaction, resumed_keywords
from agent.llm import providers
from agent.llm.edits import BadReply
from agent.llm.facts import facts_of, survey_machine
from agent.llm.prompt import Prompter
from agent.llm.proposer import LLM
from agent.llm.providers.retrying import Retrier
from agent.log.events import (
    Event,
    Judged,
    Limited,
    Measured,
    Proposed,
    Received,
    Resumed,
    Stopped,
    Surveyed,
)
from agent.log.own_runs import is_own, note_as_own
from agent.log.run_lock import lock_run
from agent.log.run_log import CARRIED, Attempt, RunLog
from agent.precheck.checker import Precheck
from agent.proposers.built_in import Rewrites, call_by_name
from agent.proposers.carried import Carrier
from agent.proposers.lineup import Lineup, Source
from agent.proposers.near_misses import NearMisses
from agent.proposing.budget import Guard
from agent.proposing.inbox import Inbox
from agent.proposing.proposal import Context, Proposer
from agent.trials import Trials
from bench.decision import is_unproven_gain
from bench.gate import Gate, has_patches, open_gate
from bench.promotion import promote
from bench.result import BYTE_EQUAL, Rejection, Result
from bench.summary import describe_gate
from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from flatstep.files.rank_files import RankFiles
from flatstep.files.settings import Settings
from flatstep.files.stored import StoredWorkload
from flatten.control.launcher import Say
from flatten.control.sandboxing import require_sandbox_here
from flatten.control.session import Session
from flatten.control.size_proof import check_sizes_ahead
from flatten.store.redaction import redact_typed
from flatten.workers.closing import Closing
from flatten.workers.team import TeamFailure

_logger = logging.getLogger("flatstep")


def _holds_foreign_code(log: RunLog) -> bool:
    """Whether going on with it may run code that no gate has promoted. Another's log may pass that off as a rewrite."""
    has_replies = log.received or not all(each.is_rewrite or each.is_carried for each in log.attempts)
    is_awaiting_one = log.unjudged and not log.unjudged.source.startswith(("rewrite:", CARRIED))
    return bool(has_replies or is_awaiting_one or not is_own(log, log.choices))


class Optimizer(Closing):
    """Makes a target's step faster, one attempt at a time.

    >>> with Optimizer("cpu", llm="none") as optimizer:
    ...     attempt = optimizer.step()

    Keywords mirror the flags. A `proposer` takes the LLM's place. `say` gets lines worth keeping, `status` what
    is going on just now, and `on_event` each event of the log. The workers end with `close`, with the object,
    or with the process.
    """

    def __init__(
        self,
        target: str,
        *,
        model: str | None = None,
        llm: str | None = None,
        base_url: str | None = None,
        proposer: Proposer | None = None,
        rewrites: bool = True,
        carry: bool = True,
        root: str | Path = ".",
        name: str | None = None,
        say: Say = _logger.info,
        status: Say = _logger.debug,
        on_event: Callable[[Event], None] = lambda _: None,
        _resumed: Path | None = None,
        **flags: Any,
    ) -> None:
        self._start, self._status = time.monotonic(), status
        settings = {key: flags.pop(key) for key in (*Settings.model_fields, *Machines.model_fields) if key in flags}
        stored = StoredWorkload.select(target, root=root, model=model, name=name, **settings)
        if proposer and (llm not in (None, providers.NONE) or not callable(getattr(proposer, "propose", None))):
            raise FlatstepError("A proposer is an object with a method propose(context), and takes the place of llm.")
        chosen = self._chosen = Chosen.from_flags(providers.NONE if proposer else llm, base_url, flags, needs_key=True)
        if proposer and chosen.llm_options.replies > 1:
            raise FlatstepError("replies is for an LLM. A proposer of your own is asked for one reply at a time.")
        provider = None if chosen.llm == providers.NONE else chosen.connect()
        with ExitStack() as stack:
            needs_sandbox = bool(provider or proposer)
            if _resumed:
                stack.callback(lock_run(_resumed).release)
                needs_sandbox |= _holds_foreign_code(RunLog.open(_resumed))
            if needs_sandbox and stored.machines.sandbox != "off":
                require_sandbox_here()
            session = self._session = stack.enter_context(
                Session(stored, say, Gate.PRELOADS + Rewrites.PRELOADS, status=status)
            )
            reason = f"{type(proposer).__name__} proposes" if proposer else chosen.reason
            say(redact_typed(f"Optimizing {stored}. LLM: {chosen.llm} ({reason})"))
            gate_options = chosen.gate_options
            self.gate = Gate(session, gate_options) if _resumed else open_gate(session, gate_options, may_restart=True)
            self._incumbent = session.read(stored.optimized)
            if needs_sandbox or has_patches(self._incumbent):
                session.require_sandbox()
            self.gate.opening = with_known_mfu(self.gate.opening, stored, self._incumbent)
            say(describe_gate(self.gate))
            self._history = History(stored, _resumed)
            self._carrier = Carrier(session, self._history, is_on=carry)
            self.log = RunLog.open(_resumed) if _resumed else RunLog.create(stored.root / "runs")
            if not _resumed:
                stack.callback(lock_run(self.log.folder).release)
            self.log.on_event, machine = on_event, survey_machine(self.gate)
            self._open_log(bool(_resumed), rewrites, machine)
            self._resources = stack.pop_all()
        options, history, gate = chosen.completed_llm_options(), self._history, self.gate
        facts = facts_of(stored, gate.manifest, gate.survey.conditions, gate.rule, machine)
        self._prompter = Prompter(
            facts, say, history.earlier_attempts, chosen.templates, options, self._profiler.of, history.left_behind
        )
        self._guard = Guard(self.log, chosen.tariff, self._start, has_llm=bool(provider or proposer))
        retrier = provider and Retrier(redact_typed(chosen.llm), provider, options.retries, say)
        self._llm = retrier and LLM(retrier, self._prompter, self._guard)
        asked: Source | None = self._llm or proposer
        # A CPU has no card to spare, and there the gate compiles beside other work.
        workers = (lambda: (session.pool, session.sandbox)) if stored.target.device_type == "cuda" else None
        self._precheck = Precheck(stored.target, self.log.choices, bool(gate.manifest.halves), workers, say)
        self._rewrites = Rewrites(session)
        inbox, own = Inbox(self.log, self._llm.wait) if self._llm else Inbox(self.log), [asked] if asked else []
        sources: list[Source] = [NearMisses(), inbox] if asked or self.log.waiting else []
        sources += [self._carrier.before_rewrites(), *([self._rewrites] if rewrites else []), self._carrier, *own]
        self._lineup = Lineup(sources, [inbox, asked] if asked else [self._rewrites], self._guard, options.trials)

    @classmethod
    def resume(cls, run: str | Path, **changes: Any) -> Self:
        """Go on with the run in `runs/ID`, with its own choices but for the keywords given here."""
        log = RunLog.open(Path(run))
        return cls(log.started.target, _resumed=log.folder, **require_no_redaction(resumed_keywords(log, changes)))

    def step(self) -> Attempt:
        """Make one attempt: a reply that waits, the next rewrite, a patch that is carried over, or a new reply.

        The trials that the LLM asks for first belong to it.
        """
        return self._attempt(self._chosen.limits)

    def run(self, budget: int | None = None, **limits: Any) -> list[Attempt]:
        """Make attempts until a limit is reached: `max_cost`, `max_time`, `patience`, or `budget` more counted ones."""
        first, chosen = len(self.log.attempts), self._chosen.limits
        given = chosen.updated(budget=budget, **limits)
        if budget is not None or chosen.budget is None:
            given = given.updated(budget=self.spent + (DEFAULT_BUDGET if budget is None else budget))
        self.log.append(Limited(limits=given))
        self._rewrites.starts_with_all = True
        try:
            with ExitStack() as stack:
                stack.callback(self._hang_up)
                while True:
                    self._attempt(given)
        except Exhausted as reason:
            self.log.append(Stopped(reason=str(reason)))
        # On a costly step such a check takes longer here than in training, which makes one of its two steps anyway.
        if self.gate.manifest.sizes and given.max_time is None and not self.gate.manifest.is_costly:
            self._status("Checking sizes ahead of training")
            with suppress(TeamFailure):  # training checks them then
                check_sizes_ahead(self._session, self._has_only_own_code())
        return self.log.attempts[first:]

    def measure(self) -> Result:
        """The incumbent against eager, afresh. Multiplying the promoted gains would overstate it."""
        self._status("Measuring the result against eager")
        result = self.gate.measure(self._incumbent)
        is_hidden = is_unproven_gain(result.speedup, result.interval) and not self.gate.manifest.is_costly
        if is_hidden and any(each.promoted for each in self.log.attempts):  # a costly step's timing has gone on already
            self._status("Measuring again and for longer, since noise hides the gain")
            result = self.gate.measure(self._incumbent, timings=3 * self.gate.rule.timings)
        self._profiler.of(self._incumbent)
        result = with_known_mfu(result, self._session.stored, self._incumbent)
        self.log.append(Measured(when="closing", result=result))
        return result

    @property
    def spent(self) -> int:
        """How many of the run's attempts count towards the budget."""
        return self._guard.counted(self.log.attempts)

    def close(self) -> None:
        with self._resources:
            self._hang_up()

    def _hang_up(self) -> None:
        if self._llm:
            self._llm.stop()

    def _has_only_own_code(self) -> bool:
        """Whether flattening and the built-in rewrites have written all of the incumbent. An older log may lie."""
        if any(isinstance(event, Resumed) for event in self.log.events):
            return False
        is_from_baseline = self.log.started.digest == self._session.read(self._session.stored.flattened).digest
        return is_from_baseline and all(attempt.is_rewrite for attempt in self.log.attempts if attempt.promoted)

    def _attempt(self, limits: Limits) -> Attempt:
        if self._session.is_closed:
            raise FlatstepError("This Optimizer has been closed.")
        log, candidate = self.log, None
        proposed = log.awaiting_verdict() or self._propose(limits)
        if not proposed.source.startswith("rewrite:"):
            self._session.require_sandbox()
        self._ask_meanwhile()
        try:
            candidate = self._apply(proposed)
            self._status(f"Judging attempt {proposed.attempt}: {proposed.idea}")
            result = self._history.repeated(log, candidate) or self._judge(candidate)
        except Rejection as rejection:
            result = rejection.result()
        log.append(Judged(attempt=proposed.attempt, result=result, digest=candidate.digest if candidate else None))
        if candidate and result.verdict == "faster":
            self._promote(candidate)
        self._carrier.conclude(log)
        return log.attempts[-1]

    def _propose(self, limits: Limits) -> Proposed:
        while isinstance(offer := self._lineup.next(self._context(), limits), Received):
            self._session.require_sandbox()
            self._status(f"Making trial {len(self.log.trials) + 1}: {offer.idea}")
            Trials(self.gate, self.log, self._precheck).run(offer, self._incumbent, self._call_rewrite)
            self._ask_meanwhile()
        return offer

    def _context(self) -> Context:
        log, incumbent, prompter = self.log, self._incumbent, self._prompter
        return Context(incumbent, log, self._status, lambda: prompter.prompt(incumbent, log).text)

    def _ask_meanwhile(self) -> None:
        if self._llm:
            self._llm.ask_meanwhile(self._context())

    def _apply(self, proposed: Proposed) -> RankFiles:
        log, number, incumbent = self.log, proposed.attempt, self._incumbent
        try:
            edited = candidate_of(log, incumbent, proposed, log.read(number, "reply.md"), self._call_rewrite)
        except BadReply as problem:
            raise rejection_of(problem, log, number, incumbent) from None
        candidate, patch = through_worktree(self._session, incumbent, edited)
        log.write(number, "patch.diff", patch)
        return candidate

    def _call_rewrite(self, base: RankFiles, edited: RankFiles, name: str, arguments: dict[str, Any]) -> str:
        in_the_gate = [self.gate.check] if edited.digest != base.digest else []
        check_before_rewrite(base, edited, name, self._precheck.check, *in_the_gate)
        return call_by_name(self.gate.session_for(edited, is_edited=bool(in_the_gate)), edited, name, arguments)

    def _judge(self, candidate: RankFiles) -> Result:
        self._precheck.check(self._incumbent, candidate)
        return self.gate.judge(self._incumbent, candidate)

    def _promote(self, candidate: RankFiles) -> None:
        attempt = self.log.attempts[-1]
        self._incumbent, commit = promote(
            self._session, self._incumbent, self.gate.as_proven(candidate), attempt.result, attempt.idea, attempt.origin
        )
        self.log.append_promotion(self._incumbent, commit)

    def _open_log(self, resumed: bool, rewrites: bool, machine: Surveyed) -> None:
        session, stored = self._session, self._session.stored
        choices: dict[str, Any] = self._chosen.logged() | {"rewrites": rewrites}
        choices |= {"nodes": stored.machines, "conditions": self.gate.survey.conditions}
        is_vouched_for = not resumed or self._chosen.llm != providers.NONE or is_own(self.log, self.log.choices)
        if resumed:
            self._catch_up()
            self.log.append(Resumed(**choices))
        else:
            self.log.start(stored, session.read(stored.flattened), self._incumbent, choices)
        if is_vouched_for:
            note_as_own(self.log)
        self.log.append(machine)
        Inbox(self.log).recover()
        self._carrier.plan(self.log)
        self.log.append(Measured(when="opening", result=self.gate.opening))
        self._profiler = Profiler(self.gate, self.log, self._status)
        if not self.gate.manifest.is_costly:  # or it waits until a prompt needs it
            self._profiler.of(self._incumbent)

    def _catch_up(self) -> None:
        """Finish a promotion that the end of the last process came in the way of."""
        log, stored = self.log, self._session.stored
        last = log.attempts[-1] if log.attempts else None
        is_cut_short = last and last.verdict == "faster" and not last.promoted
        if last and is_cut_short and last.digest == self._incumbent.digest:
            repository, files = self._session.repository, self._incumbent.contents(stored.optimized)
            if repository.has_changes(list(files)):  # the machine went down between writing and committing
                repository.commit(files, f"Speed up {stored} {last.speedup:.3f}x: {last.idea}")
            log.append_promotion(self._incumbent, repository.last_commit(stored.optimized))
        elif log.incumbent_digest != self._incumbent.digest or log.started.settings.differences(stored.settings):
            raise FlatstepError(f"{stored} has changed since {log.folder} stopped. Start a new run.")
        elif last and is_cut_short:
            candidate = patch_in_worktree(self._session, self._incumbent, log.patch(last.number))[0]
            if (
                not is_own(log, log.choices)
                and (result := self.gate.judge(self._incumbent, candidate)).verdict not in BYTE_EQUAL
            ):
                raise FlatstepError(
                    f"{log.folder} was made elsewhere, and its last attempt does not hold here. {result.feedback}"
                )
            self._promote(candidate)
