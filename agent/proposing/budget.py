"""Hold a run to its limits."""

import time
from dataclasses import dataclass, field

from agent.choices.limits import Limits
from agent.choices.usage import Tariff, Usage
from agent.log.run_log import Attempt, RunLog
from flatstep.errors import FlatstepError


@dataclass
class Guard:
    """Its checks raise `Exhausted`."""

    log: RunLog
    tariff: Tariff
    start: float
    has_llm: bool
    asked: dict[int, bool] = field(default_factory=dict)
    """The requests that are under way, by their numbers: whether each was offered a trial."""
    _limits: Limits = field(default_factory=Limits)

    def counted(self, attempts: list[Attempt]) -> int:
        return sum(attempt.is_asked_for if self.has_llm else attempt.is_rewrite for attempt in attempts)

    def check(self, limits: Limits, is_counted: bool, is_paid_for: bool = False) -> None:
        """Before a proposal. These limits hold until the next. A reply that has waited `is_paid_for`."""
        self._limits = limits
        if is_counted:
            limits.check_attempts(*self._spent(with_waiting=not is_paid_for))
        self.check_request(Usage(cost=0) if is_counted and self.has_llm and not is_paid_for else None)

    def check_request(self, least: Usage | None, requests: int = 1) -> None:
        """Before each try at something that will use at least `least`. `requests` counts those under way too."""
        self._limits.check_time(time.monotonic() - self.start)
        if least and self._limits.max_cost is not None:
            self._limits.check_cost(self._paid(), self.tariff.required_cost(least), requests)

    def attempts_left(self, most: int) -> int:
        """How many more replies the budget and the patience have room for, up to `most`."""
        return self._limits.attempts_left(*self._spent(with_waiting=True), most)

    def affordable(self, requests: int, least: Usage, most: Usage) -> int:
        """How many of the requests may go out together. Until a reply has been paid for, each may use `most`."""
        if self._limits.max_cost is None:
            return requests
        self.check_request(least, 1 + len(self.asked))
        paid = self._paid()
        each = self.tariff.required_cost(least if paid else most)
        counts = (n for n in range(requests, 0, -1) if self._limits.allows_cost(paid, each, n + len(self.asked)))
        return next(counts, 0 if self.asked else 1)

    def _spent(self, with_waiting: bool) -> tuple[int, int]:
        """The counted attempts of the run, and those since its last promotion."""
        waiting = 0
        if with_waiting and self.has_llm:
            is_judging = bool(self.log.unjudged and self.log.unjudged.reply is not None)
            waiting = sum(not each.is_trial for each in self.log.waiting) + len(self.asked) + is_judging
        return self.counted(self.log.attempts) + waiting, self.counted(self.log.since_promotion()) + waiting

    def _paid(self) -> list[float]:
        paid = [self.tariff.required_cost(usage) for usage in self.log.usages]
        if not all(attempt.usage for attempt in self.log.attempts if attempt.is_asked_for):
            raise FlatstepError("max_cost needs each Proposal to have a usage with its cost.")
        return paid
