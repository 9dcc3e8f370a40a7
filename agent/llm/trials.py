"""How a reply asks for a trial, and how many it may ask for."""

from agent.llm.edits import heading_of, split_snippet
from agent.log.run_log import RunLog


def asks_for_trial(reply: str) -> bool:
    """It starts with `Trial:` in place of `Idea:`, or it has a snippet."""
    return heading_of(reply)[0] == "trial" or split_snippet(reply)[1] is not None


def trials_left(log: RunLog, for_each_attempt: int) -> int:
    """Those that an attempt has not used are left for later ones."""
    attempts = sum(each.is_asked_for for each in log.attempts)
    asked = sum(each.is_trial for each in log.received.copy().values())
    return max(for_each_attempt * (attempts + 1) - asked, 0)
