"""Whose turn it is to propose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from agent.choices.limits import Exhausted, Limits
from agent.llm.describing import logged_fields
from agent.llm.trials import asks_for_trial, trials_left
from agent.log.events import Proposed, Received
from agent.log.run_log import RunLog
from agent.proposing.budget import Guard
from agent.proposing.inbox import Inbox
from agent.proposing.proposal import Context, Proposal


class Source(Protocol):
    """A proposer that may also offer a reply from the run's inbox."""

    def propose(self, context: Context) -> Proposal | Received | str | None: ...


@dataclass
class Lineup:
    """Asks its sources in order, and logs the first proposal as the run's next attempt."""

    sources: Sequence[Source]
    counted: Sequence[Source]
    """Those of them that the budget and the patience hold for."""
    guard: Guard
    trials: int
    """For each attempt."""

    def next(self, context: Context, limits: Limits) -> Proposed | Received:
        """A reply that asks for a trial is no attempt, and is left in the inbox. Raises `Exhausted`."""
        log = context.log
        reached: Exhausted | None = None
        for source in self.sources:
            is_counted = any(source is each for each in self.counted)
            try:
                self.guard.check(limits, is_counted, is_paid_for=isinstance(source, Inbox))
            except Exhausted as limit:  # a budget that the rewrites have spent does not stop the carrying
                reached = limit
                continue
            with log.room_for_reply():
                if (proposal := source.propose(context)) is not None:
                    return _logged(log, proposal, may_try=is_counted and trials_left(log, self.trials) > 0)
        if reached:
            raise reached
        if noisy := [attempt for attempt in log.since_promotion() if log.is_noisy_gain(attempt)]:
            raise Exhausted(
                f"Nothing new is left to propose. Attempt {noisy[-1].number} measured {noisy[-1].speedup:.3f}x, but "
                "that gain is not proven in this much noise. A new run measures it again, best on a quieter machine."
            )
        raise Exhausted("Nothing is left to propose.")


def _logged(log: RunLog, proposal: Proposal | Received | str, may_try: bool) -> Proposed | Received:
    if isinstance(proposal, Received):
        return proposal if proposal.is_trial else Inbox(log).take(proposal)
    proposal = proposal if isinstance(proposal, Proposal) else Proposal(proposal)
    if may_try and asks_for_trial(proposal.reply):
        number = max(log.received, default=0) + 1
        received = Received(reply=number, promotions=log.promotions, is_trial=True, **logged_fields(proposal))
        Inbox(log).receive(received, proposal.reply)
        return received
    proposed = Proposed(attempt=log.next_number, origin=proposal.origin, **logged_fields(proposal))
    log.append_proposal(proposed, proposal.reply)
    return proposed
