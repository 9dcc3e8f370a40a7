"""Turn a reply into a candidate, even if it was written for a file that a promotion has since replaced."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from agent.attempts.history import before_and_after, promoted_files
from agent.llm.edits import BadReply, apply_reply, require_readable
from agent.llm.edits.kernel_source import common_ground
from agent.llm.edits.merging import Conflict, merge
from agent.llm.providers.exchange import MOST_CHARACTERS, TOO_LONG
from agent.log.events import Proposed, Received
from agent.log.run_log import RunLog
from bench.result import Rejection
from flatstep.files.rank_files import RankFiles, rank_file_name
from flatstep.files.target import Target

CallRewrite = Callable[[RankFiles, RankFiles, str, dict[str, Any]], str]
"""Given the files that a reply was written for, and then as `RunRewrite`."""

_QUOTED_CHARACTERS = 8000


def candidate_of(
    log: RunLog, incumbent: RankFiles, origin: Proposed | Received, reply: str, call_rewrite: CallRewrite
) -> RankFiles:
    """The incumbent with the reply's edits. Raises `BadReply`."""
    if origin.problem:
        raise BadReply(origin.problem)
    if len(reply) > MOST_CHARACTERS and not origin.source.startswith("rewrite:"):  # from a proposer, or from a log
        raise BadReply(TOO_LONG)
    promotions = log.promotions if origin.reply is None else log.received[origin.reply].promotions
    base = incumbent if promotions == log.promotions else files_after(log, promotions, incumbent)
    try:
        candidate = apply_reply(base, reply, partial(call_rewrite, base), partial(before_and_after, log))
    except BadReply as problem:
        if problem.rest and base is not incumbent:
            rest, problem.rest = problem.rest, None
            with suppress(BadReply):
                problem.rest = _merged(log, promotions, incumbent, base, rest)
        raise
    if base is not incumbent:
        candidate = _merged(log, promotions, incumbent, base, candidate)
    require_readable(candidate.sources[0])
    return candidate


def check_before_rewrite(
    base: RankFiles, edited: RankFiles, name: str, *checks: Callable[[RankFiles, RankFiles], None]
) -> None:
    """A rewrite runs the file, so the edits that a reply makes before it must first pass these. Raises `BadReply`."""
    require_readable(edited.sources[0])
    try:
        for check in checks:
            check(base, edited)
    except Rejection as rejection:
        raise BadReply(f"With the edits before REWRITE: {name}: {rejection}", rejection.verdict) from None


def rejection_of(problem: BadReply, log: RunLog, number: int, incumbent: RankFiles) -> Rejection:
    """For attempt `number`. The edits that did apply are stored, for a later reply to build on."""
    if not problem.rest:
        return Rejection(problem.verdict, str(problem))
    log.write(number, "partial.diff", incumbent.diff(problem.rest))
    return Rejection(problem.verdict, f'{problem}\n"BASE: {number}" brings back the edits that did apply.')


def files_after(log: RunLog, promotions: int, like: RankFiles) -> RankFiles:
    """The incumbent after that many of the run's promotions. `like` gives the ranks' constants and the kit."""
    first_rank = next(islice(promoted_files(log), promotions, None))
    return replace(like.carry_over(first_rank.sources[0]), header=first_rank.header)


def _merged(log: RunLog, promotions: int, incumbent: RankFiles, base: RankFiles, edited: RankFiles) -> RankFiles:
    since = [str(each.number) for each in log.attempts if each.promoted][promotions:]
    late = f"This reply was written before the promotion of attempt {' and '.join(since)}"
    lines = incumbent.sources[0].removesuffix("\n").split("\n")
    file_name, device_type = rank_file_name(base.name, 0), Target.parse(log.started.target).device_type
    before = common_ground(base.sources[0], incumbent.sources[0], edited.sources[0], file_name, device_type)
    try:
        merged = merge(lines, before, edited.sources[0], "It")
    except Conflict as conflict:
        raise BadReply(
            f"{late}, and both change this line:\n{conflict.line}\nIf the idea still applies, write it again for the "
            f"current file. Against the older file, the reply was:\n{base.diff(edited)[:_QUOTED_CHARACTERS]}"
        ) from None
    if merged == lines:
        raise BadReply(f"{late}, and the file has all of its changes by now.")
    return incumbent.carry_over("\n".join(merged) + "\n")
