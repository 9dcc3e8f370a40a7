"""Offer the built-in rewrites, each in turn."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from agent.llm.edits import BadReply, apply_reply
from agent.log.run_log import Attempt, RunLog
from agent.proposing.proposal import Context, Proposal
from agent.rewrites import JUDGED_ALONE, KEEP_LAYOUTS, NEED_NO_LAYOUTS, RIDE_ALONG, NotApplicable, rewrites_for
from flatstep.files.rank_files import RankFiles, split_header
from flatstep.files.size import Point
from flatstep.files.sizes import Sizes
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.workers.team import Team, TeamFailure, share_out

_PREFIX = "rewrite:"
_JOB = "agent.rewrites.job:Rewriter"
_LIMIT_S = 900  # for loading and running a file, with a watch on each line

Layouts = list[dict[str, Any]]
"""At each sample of the named sizes, the layout of each value of a file."""


class Rewrites:
    """Proposes the next built-in rewrite that this run has not tried."""

    PRELOADS = ("agent.rewrites.job",)

    def __init__(self, session: Session) -> None:
        self._session = session
        self.starts_with_all = False
        """Whether to offer all of them as one candidate first. A large gain is the quickest to prove."""

    def propose(self, context: Context) -> Proposal | None:
        incumbent, log = context.incumbent, context.log
        tried = set(log.skipped)
        takes_all = self.starts_with_all and all(map(_was_alone, (x for x in log.attempts if x.is_rewrite)))
        for attempt in (attempt for attempt in log.attempts if not _were_all_in_vain(attempt)):
            is_kept = attempt.verdict in ("faster", "inconclusive")
            parts = attempt.source.removeprefix(_PREFIX).split("+") if attempt.is_rewrite and is_kept else []
            tried |= {attempt.source, *(_PREFIX + part for part in parts)}
        # A correct rewrite that gained too little alone is carried into the next candidate.
        base, ideas = incumbent, []
        for attempt in log.since_promotion():
            if attempt.is_rewrite and attempt.verdict == "inconclusive" and not _were_all_in_vain(attempt):
                base, ideas = apply_reply(incumbent, log.read(attempt.number, "patch.diff")), [attempt.idea]

        names: list[str] = []
        layouts: Layouts = []
        stored = self._session.stored
        manifest, has_budget = self._session.manifest(stored.optimized), bool(log.choices.options.max_memory)
        offered = rewrites_for(stored.target, bool(manifest.update), has_budget, bool(manifest.halves))
        untried = {name: idea for name, idea in offered.items() if _PREFIX + name not in tried}
        for number, (name, idea) in enumerate(untried.items(), 1):
            if names and name in JUDGED_ALONE:
                break
            context.status(f"Rewriting, {number} of {len(untried)}: {idea}")
            try:
                base = base.carry_over(split_header(run_rewrite(self._session, base, name, {}, layouts))[1])
            except NotApplicable as reason:
                log.skip(_PREFIX + name, str(reason))
                continue
            names.append(name)
            ideas.append(idea)
            stands_alone = name not in RIDE_ALONG or any(each.startswith(f"{_PREFIX}{name}+") for each in tried)
            if name in JUDGED_ALONE or (stands_alone and not takes_all):
                break
        if not names:
            return _second_opinion(log)
        return Proposal(reply=incumbent.diff(base), source=_PREFIX + "+".join(names), idea="; ".join(ideas))


def _was_alone(attempt: Attempt) -> bool:
    return attempt.source.removeprefix(_PREFIX) in JUDGED_ALONE


def _were_all_in_vain(attempt: Attempt) -> bool:
    """One of them may have spoilt it for the others, so each then gets a turn of its own."""
    names = attempt.source.removeprefix(_PREFIX).split("+") if attempt.is_rewrite else []
    return attempt.verdict != "faster" and sum(name not in RIDE_ALONG for name in names) > 1


def _second_opinion(log: RunLog) -> Proposal | None:
    """The last rewrite has no next one to be carried into. If noise has hidden its gain, it is judged again."""
    # One that was judged alone and failed has taken the one before it down too.
    last = next((x for x in reversed(log.since_promotion()) if log.is_noisy_gain(x) or not _was_alone(x)), None)
    if not last or not last.is_rewrite or not log.is_noisy_gain(last):
        return None
    if sum(attempt.source == last.source for attempt in log.attempts) > 1:
        return None
    return Proposal(reply=log.patch(last.number), source=last.source, idea=last.idea)


def call_by_name(session: Session, files: RankFiles, name: str, arguments: dict[str, Any]) -> str:
    """For a reply. Raises `BadReply`."""
    try:
        return run_rewrite(session, files, name, arguments)
    except NotApplicable as reason:
        raise BadReply(f"The rewrite {name} does not apply: {reason}.") from None


def run_rewrite(
    session: Session, files: RankFiles, name: str, arguments: dict[str, Any], layouts: Layouts | None = None
) -> str:
    """Rank 0's text after the rewrite. Raises `NotApplicable`.

    `layouts` are those of `files`, unless the list is empty. Afterwards the same holds for the result.
    """
    layouts = [] if layouts is None else layouts
    try:
        with session.staged(files) as folder:
            outcome = _rewritten(session, folder, name, arguments, layouts)
    except TeamFailure as failure:  # a fault of the rewrite is no reason to end the run
        said = "Its message is not shown, since it could hold the user's data" if session.is_private else failure
        raise NotApplicable(f"it failed on this file. {said}") from None
    for note in outcome["notes"]:
        session.say(f"     {name}: {note}")
    if "skipped" in outcome:
        raise NotApplicable(outcome["skipped"])
    if name not in KEEP_LAYOUTS:
        layouts.clear()
    return str(outcome["text"])


def _rewritten(
    session: Session, folder: Path, name: str, arguments: dict[str, Any], layouts: Layouts, may_skip: bool = True
) -> dict[str, Any]:
    """The layers of a loop have the same layouts, so a costly file is watched on its short step if that runs."""
    manifest = session.manifest(folder)
    skipped = session.skippable_layers(folder) if may_skip else ()
    must_watch = not layouts and name not in NEED_NO_LAYOUTS
    with ExitStack() as stack:
        count = 2 if skipped and session.can_overlap and must_watch else 1
        teams = [stack.enter_context(session.start_rank(_JOB, skipped=skipped)) for _ in range(count)]
        share_out(teams, "rank.load", _LIMIT_S, [{"folder": str(folder), "name": session.stored.name}] * count)
        try:
            layouts += _layouts(teams, manifest.sizes) if must_watch else []
        except TeamFailure:
            if not skipped:
                raise
            stack.close()
            return _rewritten(session, folder, name, arguments, layouts, may_skip=False)
        agreed = layouts or [{} for _ in (manifest.sizes.samples if manifest.sizes else [None])]
        outcome: dict[str, Any] = teams[0].call("rewrite", name=name, layouts=agreed, arguments=arguments)[0]
    return outcome


def _layouts(teams: list[Team], sizes: Sizes | None) -> Layouts:
    """Without named sizes, two draws show which depend on the data."""
    points: list[Point | None] = [*sizes.samples] if sizes else [None]
    masks, repeats = dict.fromkeys((None, sizes.mask if sizes else None)), 1 if sizes else 2
    draws = [{"seed": new_seed(), "sizes": x, "mask": mask} for x in points for mask in masks for _ in range(repeats)]
    seen = iter(share_out(teams, "observe", _LIMIT_S, draws))
    return [_agreed([[rank for _ in range(repeats) for rank in next(seen)] for _ in masks]) for _ in points]


def _agreed(by_variant: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """One body serves all ranks, batches and variants, so a rewrite may rely only on what holds on all of them."""
    variants = [
        {key: layout for key, layout in first.items() if all(other.get(key) == layout for other in others)}
        for first, *others in by_variant
    ]
    functions = [{key.partition(".")[0] for key in each} for each in variants]
    return {
        key: layout
        for key, layout in (variants[0] | variants[-1]).items()
        if all(
            key.partition(".")[0] not in ran or seen.get(key) == layout
            for ran, seen in zip(functions, variants, strict=True)
        )
    }
