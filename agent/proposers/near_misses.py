"""Try byte-equal candidates that gained too little alone, together."""

import contextlib

from agent.attempts.history import before_and_after
from agent.llm.edits import BadReply
from agent.llm.edits.merging import bases_of, merge
from agent.log.run_log import NEAR_MISSES, Attempt, RunLog
from agent.proposing.proposal import Context, Proposal

_MOST = 8


class NearMisses:
    """Proposes the recent near misses as one candidate."""

    def propose(self, context: Context) -> Proposal | None:
        """Once after each new one: it, and as many of those before it as change other lines."""
        log = context.log
        if not log.attempts or log.attempts[-1].is_built_in or not log.attempts[-1].is_near_miss:
            return None
        spent = {n for each in log.attempts if each.promoted for n in _bases(log, each)}
        misses = [each for each in log.attempts if each.is_near_miss and each.source != NEAR_MISSES]
        lines, chosen = context.incumbent.sources[0].split("\n"), list[Attempt]()
        for attempt in [each for each in reversed(misses) if each.number not in spent][:_MOST]:
            if any(attempt.number in _bases(log, later) for later in chosen):
                continue
            with contextlib.suppress(BadReply):
                merged = merge(lines, *before_and_after(log, attempt.number), f"Attempt {attempt.number}")
                if merged != lines:
                    chosen.append(attempt)
                lines = merged
        if len(chosen) < 2:
            return None
        numbers = ", ".join(str(attempt.number) for attempt in chosen)
        return Proposal(f"BASE: {numbers}\n", NEAR_MISSES, "; ".join(attempt.idea for attempt in reversed(chosen)))


def _bases(log: RunLog, attempt: Attempt) -> list[int]:
    return [number for number, is_trial in bases_of(log.read(attempt.number, "reply.md")) if not is_trial]
