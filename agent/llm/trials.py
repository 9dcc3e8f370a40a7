"""How a reply asks for a trial, and how many it may ask for."""

from itertools import takewhile

from agent.llm.edits import heading_of, split_snippet
from agent.log.events import Proposed, Received
from agent.log.run_log import RunLog


def asks_for_trial(reply: str) -> bool:
    """It starts with `Trial:` in place of `Idea:`, or it has a snippet."""
    return heading_of(reply)[0] == "trial" or split_snippet(reply)[1] is not None


def trials_left(log: RunLog, for_each_attempt: int) -> int:
    """Those that an attempt has not used are left for later ones, up to twice as many for one."""
    attempts = sum(each.is_asked_for for each in log.attempts)
    events = log.events.copy()  # a reply may arrive meanwhile
    since_attempt = takewhile(lambda each: not isinstance(each, Proposed), reversed(events))
    in_all, in_a_row = (sum(isinstance(x, Received) and x.is_trial for x in each) for each in (events, since_attempt))
    return max(min(for_each_attempt * (attempts + 1) - in_all, 2 * for_each_attempt - in_a_row), 0)
