"""The loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

from agent import providers
from agent.edits import BadReply
from agent.events import Budgeted, Event, Judged, Measured, Promoted, Proposed, Resumed, Started
from agent.llm import LLM
from agent.patching import patch_in_worktree
from agent.proposal import Context, Proposer
from agent.rewrites.proposer import Rewrites, call_by_name
from agent.run_log import Attempt, RunLog
from bench.gate import Gate, open_gate
from bench.options import GateOptions
from bench.promotion import one_line, promote
from bench.result import Rejection, Result
from bench.summary import describe_gate
from flatten.errors import FlatstepError
from flatten.rank_files import RankFiles
from flatten.redaction import REDACTED, redact
from flatten.session import Say, Session
from flatten.stored import StoredWorkload

DEFAULT_BUDGET = 10

_logger = logging.getLogger("flatstep")


class Exhausted(Exception):
    """Nothing is left to propose."""


class Optimizer:
    """Makes a target's step faster, one attempt at a time.

    >>> with Optimizer("cpu", llm="none") as optimizer:
    ...     attempt = optimizer.step()

    Keywords mirror the flags. `say` gets lines worth keeping, `status` what is going on just now, and
    `on_event` each event of the log. The workers end with `close`, with the object, or with the process.
    """

    def __init__(
        self,
        target: str,
        *,
        model: str | None = None,
        llm: str | None = None,
        base_url: str | None = None,
        rewrites: bool = True,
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
        **gate_options: Any,
    ) -> None:
        settings = {"seq_len": seq_len, "batch_size": batch_size, "dtype": dtype, "ac": ac, "threads": threads}
        stored = StoredWorkload.select(target, root=root, model=model, name=name, **settings)
        options = GateOptions().updated(**gate_options)
        llm, reason = providers.choose_llm(llm, base_url)
        provider = None if llm == providers.NONE else providers.connect(llm, base_url, say)
        self._status = status
        with ExitStack() as stack:
            self._session = stack.enter_context(Session(stored, say, Gate.PRELOADS + Rewrites.PRELOADS))
            say(redact(f"Optimizing {stored}. LLM: {llm} ({reason})"))
            self.gate = (Gate if _resumed else open_gate)(self._session, options)
            self._incumbent = self._session.read(stored.optimized)
            say(describe_gate(self.gate))
            self.log = _resumed or RunLog.create(stored.root / "runs")
            self.log.on_event = on_event
            choices: dict[str, Any] = {"llm": llm, "base_url": base_url, "rewrites": rewrites, "options": options}
            if _resumed:
                self._catch_up()
            else:
                self._session.read(stored.flattened).write(self.log.folder / "baseline" / stored.flattened.name)
                self._incumbent.write(self.log.folder / "baseline" / stored.optimized.name)
                choices |= {"target": str(stored.target), "name": stored.name, "settings": stored.settings}
                choices["digest"] = self._incumbent.digest
            self.log.append(Resumed(**choices) if _resumed else Started(**choices))
            self.log.append(Measured(when="opening", result=self.gate.opening))
            stack.pop_all()
        self._rewrites: list[Proposer] = [Rewrites(self._session)] if rewrites else []
        self._llm: list[Proposer] = [LLM(llm, provider, self._session, self.gate)] if provider else []

    @classmethod
    def resume(cls, run: str | Path, **changes: Any) -> Self:
        """Go on with the run in `runs/ID`, with its own choices but for the keywords given here."""
        log = RunLog.open(Path(run))
        started, choices = log.started, log.choices
        keywords: dict[str, Any] = {"root": log.folder.parents[1], "name": started.name, "rewrites": choices.rewrites}
        keywords |= {"llm": choices.llm, **choices.options.model_dump()}
        if (changes.get("llm") or choices.llm).partition(":")[0].lower() == choices.llm.partition(":")[0]:
            keywords["base_url"] = choices.base_url  # another model of the same provider is on the same server
        keywords |= {key: value for key, value in changes.items() if value is not None}
        if REDACTED in f"{keywords['llm']} {keywords.get('base_url')}":
            raise FlatstepError("The run's --llm or --base-url held a secret, which is not stored. Give both again.")
        return cls(started.target, _resumed=log, **keywords)

    def step(self) -> Attempt:
        """Make one attempt: the next built-in rewrite, or when those are done, the LLM's next reply."""
        return self._attempt([*self._rewrites, *self._llm])

    def run(self, budget: int = DEFAULT_BUDGET) -> list[Attempt]:
        """Try the rewrites, then make `budget` more attempts with the LLM. With no LLM, it caps the rewrites."""
        if budget < 0:
            raise FlatstepError(f"The budget is a number of attempts, and cannot be {budget}.")
        first, total = len(self.log.attempts), self.spent + budget
        self.log.append(Budgeted(budget=total))
        try:
            while self.spent < total:
                self.step()
            while self._llm:  # a budget of 0 still leaves the rewrites
                self._attempt(self._rewrites)
        except Exhausted:
            pass
        return self.log.attempts[first:]

    def measure(self) -> Result:
        """The incumbent against eager, afresh. Multiplying the promoted gains would overstate it."""
        self._status("Measuring the result against eager")
        result = self.gate.measure(self._incumbent)
        self.log.append(Measured(when="closing", result=result))
        return result

    @property
    def spent(self) -> int:
        """How many of the run's attempts count towards the budget."""
        return sum(attempt.is_rewrite != bool(self._llm) for attempt in self.log.attempts)

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attempt(self, proposers: list[Proposer]) -> Attempt:
        log = self.log
        proposed = log.unjudged or self._propose(proposers)
        number, candidate = proposed.attempt, None
        try:
            if proposed.problem:
                raise BadReply(proposed.problem)
            run_rewrite = partial(call_by_name, self._session, self.gate, self._incumbent)
            reply = log.read(number, "reply.md")
            candidate, patch = patch_in_worktree(self._session, self._incumbent, reply, run_rewrite)
            log.write(number, "patch.diff", patch)
            self._status(f"Judging attempt {number}: {proposed.idea}")
            result = self.gate.judge(self._incumbent, candidate)
        except BadReply as problem:
            result = Result(verdict="bad_reply", feedback=str(problem))
        except Rejection as rejection:
            result = rejection.result()
        log.append(Judged(attempt=number, result=result, digest=candidate.digest if candidate else None))
        if candidate and result.verdict == "faster":
            self._promote(candidate)
        return log.attempts[-1]

    def _propose(self, proposers: list[Proposer]) -> Proposed:
        if self._session.is_closed:
            raise FlatstepError("This Optimizer has been closed.")
        context = Context(self._incumbent, self.log, self._status)
        proposal = next(filter(None, (proposer.propose(context) for proposer in proposers)), None)
        if proposal is None:
            raise Exhausted("The built-in rewrites are done, and there is no LLM to ask.")
        fields: dict[str, Any] = asdict(proposal) | {"attempt": self.log.next_number, "idea": one_line(proposal.idea)}
        if redact(proposal.reply) != proposal.reply:
            fields["problem"] = "The reply holds a secret from the environment, or a URL with a password."
        self.log.write(fields["attempt"], "reply.md", fields.pop("reply"))
        proposed = Proposed(**fields)
        self.log.append(proposed)
        return proposed

    def _promote(self, candidate: RankFiles) -> None:
        attempt = self.log.attempts[-1]
        self._incumbent, commit = promote(
            self._session, self._incumbent, self.gate.as_proven(candidate), attempt.result, attempt.idea
        )
        self._log_promotion(commit)

    def _log_promotion(self, commit: str) -> None:
        header = self._incumbent.header.partition("\n")[0]
        self.log.append(Promoted(attempt=self.log.attempts[-1].number, commit=commit, header=header))

    def _catch_up(self) -> None:
        """Finish a promotion that the end of the last process came in the way of."""
        log, stored = self.log, self._session.stored
        last = log.attempts[-1] if log.attempts else None
        is_cut_short = last and last.verdict == "faster" and not last.promoted
        if last and is_cut_short and last.digest == self._incumbent.digest:
            self._log_promotion(self._session.repository.last_commit(stored.optimized))
        elif log.incumbent_digest != self._incumbent.digest or log.started.settings.differences(stored.settings):
            raise FlatstepError(f"{stored} has changed since {log.folder} stopped. Start a new run.")
        elif last and is_cut_short:
            self._promote(patch_in_worktree(self._session, self._incumbent, log.read(last.number, "patch.diff"))[0])
