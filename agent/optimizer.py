"""The loop."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from agent.choosing import Chosen, resumed_keywords
from agent.events import Event, Judged, Limited, Measured, Promoted, Proposed, Resumed, Started, Stopped
from agent.guard import Guard
from agent.history import History, before_and_after
from agent.limits import DEFAULT_BUDGET, Exhausted, Limits
from agent.llm import providers
from agent.llm.edits import BadReply, idea_of, require_readable
from agent.llm.prompt import Prompter
from agent.llm.proposer import LLM
from agent.llm.providers.retrying import Retrier
from agent.patching import patch_in_worktree
from agent.profiler import Profiler
from agent.proposal import Context, Proposal, Proposer
from agent.proposers.built_in import Rewrites, call_by_name
from agent.proposers.carried import Carrier
from agent.proposers.near_misses import NearMisses
from agent.run_log import Attempt, RunLog
from agent.usage import Usage
from bench.decision import is_unproven_gain
from bench.gate import Gate, open_gate
from bench.promotion import one_line, promote
from bench.result import Rejection, Result
from bench.summary import describe_gate
from flatten.config.machines import Machines
from flatten.config.redaction import REDACTED, redact, redact_typed
from flatten.config.settings import Settings
from flatten.control.launcher import Say
from flatten.control.session import Session
from flatten.control.size_proof import check_sizes_ahead
from flatten.errors import FlatstepError
from flatten.store.rank_files import RankFiles
from flatten.store.stored import StoredWorkload
from flatten.workers.closing import Closing
from flatten.workers.team import TeamFailure

_logger = logging.getLogger("flatstep")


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
        seq_len: int | None = None,
        batch_size: int | None = None,
        dtype: str | None = None,
        ac: str | None = None,
        threads: int | None = None,
        say: Say = _logger.info,
        status: Say = _logger.debug,
        on_event: Callable[[Event], None] = lambda _: None,
        _resumed: RunLog | None = None,
        **flags: Any,
    ) -> None:
        self._start, self._status = time.monotonic(), status
        settings = {"seq_len": seq_len, "batch_size": batch_size, "dtype": dtype, "ac": ac, "threads": threads}
        settings |= {key: flags.pop(key) for key in (*Settings.model_fields, *Machines.model_fields) if key in flags}
        stored = StoredWorkload.select(target, root=root, model=model, name=name, **settings)
        if proposer and (llm not in (None, providers.NONE) or not callable(getattr(proposer, "propose", None))):
            raise FlatstepError("A proposer is an object with a method propose(context), and takes the place of llm.")
        chosen = self._chosen = Chosen.from_flags(providers.NONE if proposer else llm, base_url, flags, needs_key=True)
        provider = None if chosen.llm == providers.NONE else providers.connect(chosen.llm, base_url)
        if provider and chosen.limits.max_cost is not None:
            chosen.tariff.required_cost(Usage())
        with ExitStack() as stack:
            session = self._session = stack.enter_context(Session(stored, say, Gate.PRELOADS + Rewrites.PRELOADS))
            reason = f"{type(proposer).__name__} proposes" if proposer else chosen.reason
            say(redact_typed(f"Optimizing {stored}. LLM: {chosen.llm} ({reason})"))
            gate_options = chosen.gate_options
            self.gate = Gate(session, gate_options) if _resumed else open_gate(session, gate_options, may_restart=True)
            self._incumbent = session.read(stored.optimized)
            say(describe_gate(self.gate))
            self._history = History(stored, _resumed.folder if _resumed else None)
            self._carrier = Carrier(session, self._history, is_on=carry)
            self._open_log(_resumed, rewrites, on_event)
            stack.pop_all()
        options = chosen.completed_llm_options()
        earlier = self._history.earlier_attempts
        self._prompter = Prompter(
            session, self.gate, earlier, chosen.templates, options, self._profiler.of, self._history.left_behind
        )
        self._guard = Guard(self.log, chosen.tariff, self._start, has_llm=bool(provider or proposer))
        if provider:
            retrier = Retrier(redact_typed(chosen.llm), provider, options.retries, say)
            proposer = LLM(retrier, self._prompter, options, self._guard.check_request)
        self._rewrites = Rewrites(session)
        built_in: list[Proposer] = [self._rewrites] if rewrites else []
        own: list[Proposer] = [NearMisses(), proposer] if proposer else []
        self._counted = next(reversed(built_in + own), None)
        self._proposers: list[Proposer] = [self._carrier.before_rewrites(), *built_in, self._carrier, *own]

    @classmethod
    def resume(cls, run: str | Path, **changes: Any) -> Self:
        """Go on with the run in `runs/ID`, with its own choices but for the keywords given here."""
        log = RunLog.open(Path(run))
        keywords = resumed_keywords(log, changes)
        if REDACTED in f"{keywords.get('llm')} {keywords.get('base_url')}":
            raise FlatstepError("The run's --llm or --base-url held a secret, which is not stored. Give both again.")
        return cls(log.started.target, _resumed=log, **keywords)

    def step(self) -> Attempt:
        """Make one attempt: the next built-in rewrite, then a patch that is carried over, then the LLM's next reply."""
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
            while True:
                self._attempt(given)
        except Exhausted as reason:
            self.log.append(Stopped(reason=str(reason)))
        if self.gate.manifest.sizes and given.max_time is None:
            self._status("Checking sizes ahead of training")
            with suppress(TeamFailure):  # training checks them then
                check_sizes_ahead(self._session, self._has_only_own_code())
        return self.log.attempts[first:]

    def measure(self) -> Result:
        """The incumbent against eager, afresh. Multiplying the promoted gains would overstate it."""
        self._profiler.of(self._incumbent)
        self._status("Measuring the result against eager")
        result = self.gate.measure(self._incumbent)
        if is_unproven_gain(result.speedup, result.interval) and any(each.promoted for each in self.log.attempts):
            self._status("Measuring again and for longer, since noise hides the gain")
            result = self.gate.measure(self._incumbent, timings=3 * self.gate.rule.timings)
        self.log.append(Measured(when="closing", result=result))
        return result

    @property
    def spent(self) -> int:
        """How many of the run's attempts count towards the budget."""
        return self._guard.counted(self.log.attempts)

    def close(self) -> None:
        self._session.close()

    def _has_only_own_code(self) -> bool:
        """Whether flattening and the built-in rewrites have written all of the incumbent."""
        is_from_baseline = self.log.started.digest == self._session.read(self._session.stored.flattened).digest
        return is_from_baseline and all(attempt.is_rewrite for attempt in self.log.attempts if attempt.promoted)

    def _attempt(self, limits: Limits) -> Attempt:
        if self._session.is_closed:
            raise FlatstepError("This Optimizer has been closed.")
        log, candidate = self.log, None
        proposed = log.awaiting_verdict() or self._propose(limits)
        try:
            candidate = self._apply(proposed)
            self._status(f"Judging attempt {proposed.attempt}: {proposed.idea}")
            result = self._history.repeated(log, candidate) or self.gate.judge(self._incumbent, candidate)
        except Rejection as rejection:
            result = rejection.result()
        log.append(Judged(attempt=proposed.attempt, result=result, digest=candidate.digest if candidate else None))
        if candidate and result.verdict == "faster":
            self._promote(candidate)
        self._carrier.conclude(log)
        return log.attempts[-1]

    def _propose(self, limits: Limits) -> Proposed:
        log, incumbent, prompter = self.log, self._incumbent, self._prompter
        context = Context(incumbent, log, self._status, lambda: prompter.prompt(incumbent, log).text)
        reached: Exhausted | None = None
        for proposer in self._proposers:
            try:
                self._guard.check(limits, is_counted=proposer is self._counted)
            except Exhausted as limit:  # a budget that the rewrites have spent does not stop the carrying
                reached = limit
                continue
            with log.room_for_reply():
                if (proposal := proposer.propose(context)) is not None:
                    return self._log_proposal(proposal)
        if reached:
            raise reached
        if noisy := [attempt for attempt in log.since_promotion() if log.is_noisy_gain(attempt)]:
            raise Exhausted(
                f"Nothing new is left to propose. Attempt {noisy[-1].number} measured {noisy[-1].speedup:.3f}x, but "
                "that gain is not proven in this much noise. A new run measures it again, best on a quieter machine."
            )
        raise Exhausted("Nothing is left to propose.")

    def _log_proposal(self, proposal: Proposal | str) -> Proposed:
        log = self.log
        proposal = proposal if isinstance(proposal, Proposal) else Proposal(proposal)
        has_secret = redact(proposal.reply) != proposal.reply
        proposed = Proposed(
            attempt=log.next_number,
            source=proposal.source,
            idea=one_line(proposal.idea or idea_of(proposal.reply)),
            problem="The reply holds a secret, or a URL with a password." if has_secret else proposal.problem,
            usage=proposal.usage,
        )
        log.append_proposal(proposed, proposal.reply)
        return proposed

    def _apply(self, proposed: Proposed) -> RankFiles:
        log, number, incumbent = self.log, proposed.attempt, self._incumbent
        if proposed.problem:
            raise Rejection("bad_reply", proposed.problem)
        try:
            candidate, patch = patch_in_worktree(
                self._session,
                incumbent,
                log.read(number, "reply.md"),
                run_rewrite=partial(call_by_name, self._session, self.gate, incumbent),
                recall=partial(before_and_after, log),
            )
            require_readable(candidate.sources[0])
        except BadReply as problem:
            if problem.rest:
                log.write(number, "partial.diff", incumbent.diff(problem.rest))
            advice = f'\n"BASE: {number}" brings back the edits that did apply.' if problem.rest else ""
            raise Rejection(problem.verdict, f"{problem}{advice}") from None
        log.write(number, "patch.diff", patch)
        return candidate

    def _promote(self, candidate: RankFiles) -> None:
        attempt = self.log.attempts[-1]
        self._incumbent, commit = promote(
            self._session, self._incumbent, self.gate.as_proven(candidate), attempt.result, attempt.idea
        )
        self._log_promotion(commit)

    def _log_promotion(self, commit: str) -> None:
        header = self._incumbent.header.partition("\n")[0]
        self.log.append(Promoted(attempt=self.log.attempts[-1].number, commit=commit, header=header))

    def _open_log(self, resumed: RunLog | None, rewrites: bool, on_event: Callable[[Event], None]) -> None:
        session, stored, chosen = self._session, self._session.stored, self._chosen
        self.log = resumed or RunLog.create(stored.root / "runs")
        self.log.on_event = on_event
        choices: dict[str, Any] = {"llm": redact_typed(chosen.llm), "rewrites": rewrites}
        choices["base_url"] = chosen.base_url and redact_typed(chosen.base_url)
        choices |= {"options": chosen.gate_options, "llm_options": chosen.llm_options, "limits": chosen.limits}
        choices |= {"nodes": stored.machines, "conditions": self.gate.survey.conditions}
        if resumed:
            self._catch_up()
        else:
            session.read(stored.flattened).write(self.log.baseline.with_name(stored.flattened.name))
            self._incumbent.write(self.log.baseline)
            choices |= {"target": str(stored.target), "name": stored.name, "settings": stored.settings}
            choices["digest"] = self._incumbent.digest
        self.log.append(Resumed(**choices) if resumed else Started(**choices))
        self._carrier.plan(self.log)
        self.log.append(Measured(when="opening", result=self.gate.opening))
        self._profiler = Profiler(self.gate, self.log, self._status)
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
            self._log_promotion(repository.last_commit(stored.optimized))
        elif log.incumbent_digest != self._incumbent.digest or log.started.settings.differences(stored.settings):
            raise FlatstepError(f"{stored} has changed since {log.folder} stopped. Start a new run.")
        elif last and is_cut_short:
            self._promote(patch_in_worktree(self._session, self._incumbent, log.patch(last.number))[0])
