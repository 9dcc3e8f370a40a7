"""Hold a run to its limits."""

import time
from dataclasses import dataclass, field

from agent.limits import Limits
from agent.run_log import Attempt, RunLog
from agent.usage import Tariff, Usage
from flatten.errors import FlatstepError


@dataclass
class Guard:
    """Its checks raise `Exhausted`."""

    log: RunLog
    tariff: Tariff
    start: float
    has_llm: bool
    _limits: Limits = field(default_factory=Limits)

    def counted(self, attempts: list[Attempt]) -> int:
        return sum(attempt.is_built_in != self.has_llm and not attempt.is_carried for attempt in attempts)

    def check(self, limits: Limits, is_counted: bool) -> None:
        """Before a proposal. These limits hold until the next."""
        self._limits = limits
        if is_counted:
            limits.check_attempts(self.counted(self.log.attempts), self.counted(self.log.since_promotion()))
        self.check_request(Usage(cost=0) if is_counted and self.has_llm else None)

    def check_request(self, least: Usage | None) -> None:
        """Before each try at something that will use at least `least`."""
        self._limits.check_time(time.monotonic() - self.start)
        if least and self._limits.max_cost is not None:
            paid = [self.tariff.required_cost(usage) for usage in self.log.usages]
            if not all(attempt.usage or attempt.is_built_in for attempt in self.log.attempts):
                raise FlatstepError("max_cost needs each Proposal to have a usage with its cost.")
            self._limits.check_cost(paid, self.tariff.required_cost(least))
