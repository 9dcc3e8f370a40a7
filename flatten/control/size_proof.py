"""Hold files with named sizes to eager at many sizes: to find where their ranges end, and ahead of training."""

import bisect
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from flatstep.errors import some_of
from flatstep.files.checked_sizes import Case, CheckedSizes, case_of
from flatstep.files.model_names import RECORDED
from flatstep.files.ranges import Range
from flatstep.files.rank_files import RankFiles, rank_file_name
from flatstep.files.recording import Recording
from flatstep.files.results import differing
from flatstep.files.size import Point
from flatstep.files.sizes import Mask, Sizes, point_text
from flatten.control.launcher import new_seed
from flatten.control.progress import counted
from flatten.control.session import Session
from flatten.control.size_plans import Plan
from flatten.folding.sizes import Unsized
from flatten.workers.team import Team, TeamFailure, call_each

_JOB = "flatten.jobs.size_checker:SizeChecker"
_SECONDS_FOR_SEEN, _SECONDS_FOR_OTHERS = 30.0, 10.0
_LIMIT_S = 900.0
_MOST_FAILURES = 8


class _Checker(ExitStack):
    """Its workers are started anew after a size has failed, since the model may be in any state by then."""

    def __init__(
        self,
        session: Session,
        files: RankFiles,
        is_trusted: bool,
        mask: Mask | None = None,
        skipped: tuple[str, ...] = (),
    ) -> None:
        """With `mask`, a size must pass in both variants. Each step leaves out the `skipped` layers."""
        super().__init__()
        self._skipped = skipped
        self._masks = dict.fromkeys((None, mask))
        self._session, self._files, self._is_trusted = session, files, is_trusted
        self._teams: list[Team] = []
        self._known: dict[str, str | None] = {}

    @property
    def teams(self) -> list[Team]:
        """One steps both ways, unless loading a file is the end of `fully_shard` or two can run at once."""
        if not self._teams:
            session, folder = self._session, self.enter_context(self._session.staged(self._files))
            count = 2 if session.stored.target.world_size > 1 or self._is_at_once else 1
            self._teams = [
                self.enter_context(session.start_rank(_JOB, self._is_trusted, skipped=self._skipped))
                for _ in range(count)
            ]
            self._teams[-1].call("rank.load", _LIMIT_S, folder=str(folder), name=self._files.name)
        return self._teams

    @property
    def _is_at_once(self) -> bool:
        return bool(self._skipped) and self._session.can_overlap

    def problem(self, point: Point, in_each_variant: bool = True) -> str | None:
        masks = self._masks if in_each_variant else [None]
        return next(filter(None, (self._problem(point, mask) for mask in masks)), None)

    def _problem(self, point: Point, mask: Mask | None) -> str | None:
        if (key := f"{point}{mask}") not in self._known:
            draw = {"seed": new_seed(), "sizes": point, "mask": mask, "part": "model"}
            try:
                calls = [(self.teams[0], "sample_eagerly"), (self.teams[-1], "sample")]
                wrong = differing(*call_each(calls, _LIMIT_S, self._is_at_once, **draw))
                self._known[key] = f"the step differs from eager in {some_of(list(wrong))}" if wrong else None
            except TeamFailure as failure:
                self._known[key] = str(failure).strip().splitlines()[0].rstrip(".")
            if self._known[key]:
                self.close()
                self._teams = []
        return self._known[key]


def proven_sizes(session: Session, files: RankFiles, sizes: Sizes, plan: Plan, skipped: tuple[str, ...]) -> Sizes:
    """With ranges that end where the model or the baseline stops working. Raises `Unsized`.

    The steps leave out the `skipped` layers, if eager and the file then still agree at the typical size.
    """
    session.status("Finding where the ranges of the sizes end")
    with _Checker(session, files, is_trusted=True, mask=sizes.mask, skipped=skipped) as checker:
        if problem := checker.problem(plan.typical):
            if skipped:
                return proven_sizes(session, files, sizes, plan, skipped=())
            raise Unsized(f"At {point_text(plan.typical)}, {problem}.")
        for name in plan.ranges:
            plan = _narrowed(session, checker, plan, name, plan.typical, upwards=False)
        for name in plan.ranges:
            plan = _narrowed(session, checker, plan, name, plan.low, upwards=True)
        points = counted(session.status, "Checking sizes against eager", [*plan.mix, *plan.corners])
        # The gate times the mix in the first variant alone.
        failed = {point_text(x): problem for x in points if (problem := checker.problem(x, x in plan.corners))}
    mix, corners = ([x for x in each if point_text(x) not in failed] for each in (plan.mix, plan.corners))
    for point, problem in failed.items():
        if 2 * len(mix) < len(plan.mix) or not corners:
            raise Unsized(f"Most sizes do not work. At {point}: {problem}.")
        session.say(f"Candidates are not checked at {point}, and training will find that it stays eager: {problem}")
    return sizes.model_copy(update={"ranges": plan.ranges, "mix": mix, "corners": corners})


def _narrowed(session: Session, checker: _Checker, plan: Plan, name: str, others: Point, upwards: bool) -> Plan:
    """The other sizes stay at `others`, while this one goes from its typical value to one end of its range."""
    whole, typical = plan.ranges[name], plan.typical[name]
    values = range(typical, whole.highest + 1, whole.step) if upwards else range(typical, whole.lowest - 1, -whole.step)
    if not checker.problem(others | {name: values[-1]}):
        return plan
    count = max(bisect.bisect(values, False, key=lambda value: bool(checker.problem(others | {name: value}))), 1)
    failed, end = others | {name: values[min(count, len(values) - 1)]}, values[count - 1]
    session.say(
        f"{name} {'ends' if upwards else 'starts'} at {end}. At {point_text(failed)}: {checker.problem(failed)}"
    )
    narrower = Range(whole.lowest, end, whole.step) if upwards else Range(end, whole.highest, whole.step)
    return replace(plan, ranges=plan.ranges | {name: narrower})


def check_sizes_ahead(session: Session, is_trusted: bool = False) -> None:
    """Spend a few seconds on the sizes that training is likeliest to meet, so that it need not check those.

    Files that are trusted run outside the sandbox, so training finds their kernels built.
    """
    stored = session.stored
    if not (sizes := session.manifest(stored.optimized).sizes):
        return
    with _Checker(session, session.read(stored.optimized), is_trusted) as checker:
        surroundings = checker.teams[0].call("surroundings")
        memories = [
            CheckedSizes(stored.optimized / rank_file_name(stored.name, n), x) for n, x in enumerate(surroundings)
        ]
        start, outcomes = time.monotonic(), dict[Case, str | None]()
        for point, limit_s in _likeliest(session, sizes):
            if time.monotonic() - start > limit_s or sum(map(bool, outcomes.values())) >= _MOST_FAILURES:
                break
            if (case := case_of(point, False)) not in outcomes and case not in memories[0].outcomes:
                outcomes[case] = checker.problem(point)
    for memory in memories:
        memory.note({case: None for case, problem in outcomes.items() if not problem})
    if outcomes:
        failed = [case for case, problem in outcomes.items() if problem]
        exceptions = f", and {len(failed)} did not pass, such as {failed[0]}" if failed else ""
        session.say(f"Checked {len(outcomes)} sizes against eager ahead of training{exceptions}")


def _likeliest(session: Session, sizes: Sizes) -> Iterator[tuple[Point, float]]:
    """Those that were seen, and then those that differ from the typical size in one value, the nearest first.

    Each comes with the time until which it is worth a check.
    """
    stored, typical = session.stored, sizes.mix[0]
    if (model := stored.settings.model).startswith(RECORDED):
        seen = Recording.read(stored.root / model.removeprefix(RECORDED)).seen
        ordered = sorted(seen, key=lambda each: -each[1])
        yield from ((point, _SECONDS_FOR_SEEN) for point, _ in ordered if sizes.serves(point))
    yield from ((point, _SECONDS_FOR_OTHERS) for point in sizes.mix)
    steps = [(name, value) for name, each in sizes.ranges.items() for value in each.values]
    for name, value in sorted(steps, key=lambda step: abs(step[1] / typical[step[0]] - 1)):
        yield typical | {name: value}, _SECONDS_FOR_OTHERS
