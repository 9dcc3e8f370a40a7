"""All the calls that two sides make for one result: the checks, which come once, and then each timing."""

import math
from collections.abc import Callable
from dataclasses import replace

from bench.decision import PromotionRule
from bench.gate.arena import Arena, Borderline, ReferenceFailed, UnservedSize
from bench.gate.duel import Duel, Timing
from bench.gate.safety import Inspection, Sample
from bench.gate.sizes import largest_draw, proven_draws, timed_sizes, unseen_draws
from bench.gate.survey import dropped, with_margin
from bench.result import Rejection, mebibytes
from bench.side import Draw, Side
from flatstep.files.layer_loops import skippable_layers
from flatten.control.launcher import new_seed

_SIZE_TRIES = 4


class Hearing:
    """Checks and times a candidate. Its methods raise `Rejection`.

    A cheap step is checked whole, in the processes of its first timing. A costly one is checked on its short step,
    in processes of their own, so that nothing which a file keeps from a short call can reach a whole one.
    """

    def __init__(self, arena: Arena, rule: PromotionRule, inspection: Inspection | None = None) -> None:
        """Without an `inspection`, the candidate's use of memory is not watched."""
        self._arena, self._rule, self._inspection = arena, rule, inspection
        self._session, self._manifest, self._survey = arena.session, arena.manifest, arena.survey
        self.timings: list[Timing] = []
        self.is_checked = False
        """Whether the checks are done with. A caller sets this if it knows that they have passed before."""
        files = filter(None, (arena.reference, arena.candidate))
        is_alike = self._survey.skipped and all(skippable_layers(x.sources[0]) == self._survey.skipped for x in files)
        self.skipped = self._survey.skipped if is_alike else ()
        self._tries_left = _SIZE_TRIES

    def time(self, stage: str, most_pairs: float = math.inf, then: Callable[[Side], None] | None = None) -> Timing:
        """Make one more timing in fresh processes, and before it the checks if they are still to be made.

        `then` gets the candidate's side after the timing, while it is still warm.
        """
        while True:
            try:
                self.timings.append(self._time(stage, most_pairs, then))
                self.is_checked = True
                return self.timings[-1]
            except Borderline as stress:
                self._survey.stresses.remove(str(stress))
                self._session.say(dropped(str(stress)))
            except UnservedSize:
                self._tries_left -= 1

    def _time(self, stage: str, most_pairs: float, then: Callable[[Side], None] | None) -> Timing:
        survey, sizes, inspection = self._survey, self._manifest.sizes, None if self.is_checked else self._inspection
        short_samples = None if self.is_checked else self._check_short_step()
        checks_here = not self.is_checked and short_samples is None
        inspects_first = checks_here and survey.has_spare_room and not survey.take_turns
        if inspection and not inspects_first:
            inspection.wait_until_loaded()
        mix = timed_sizes(sizes, len(self.timings))
        with self._arena.duel() as duel:
            self._session.status(stage)
            if checks_here or not self._manifest.is_costly:
                duel.warm_up()
            if checks_here:
                self._check(duel)
            elif self._manifest.is_costly:
                duel.try_draws([largest_draw(sizes, is_timed=self.is_checked)], is_inspected=True)
                if sizes:  # the kit tries its products at each new size, which the step's time must not include
                    duel.try_draws([Draw(new_seed(), sizes=mix[0], part="model")])
            if inspection and inspects_first:
                inspection.run(duel.samples)
            # The calls of the first timing count towards those after which a candidate may go wrong.
            timing = duel.time(
                replace(self._rule, stops_early=not (checks_here and inspection)), mix, stage, most_pairs
            )
            if checks_here and self._arena.reference:  # a candidate may turn to static buffers once it has warmed up
                duel.require_fresh_outputs()
            if then:
                then(duel.candidate)
        if inspection and short_samples is not None:
            at_once = self._session.can_overlap and not survey.take_turns
            inspection.run_beside(duel.samples[0], short_samples, self.skipped, at_once)
        elif inspection and not inspects_first:  # only now is there room for it
            inspection.run(duel.samples)
        return timing

    def _check_short_step(self) -> list[Sample] | None:
        """Returns the calls for an inspection, or None if the checks must be made on the whole step."""
        if not self.skipped:
            return None
        has_agreed, suspect = False, None
        self._session.status("Loading the files, and building their kernels")
        try:
            with self._arena.duel(self.skipped, is_measured=False) as duel:
                duel.warm_up(explains=False)
                has_agreed = True
                self._check(duel)
                if self._arena.reference:
                    suspect = duel.heaviest if self._excess(duel) else None
                    duel.require_fresh_outputs()
            if suspect:
                self._require_lean(suspect)
            return duel.samples
        except (Rejection, ReferenceFailed) as failure:
            if has_agreed or getattr(failure, "verdict", None) == "timeout":
                raise
        self.skipped = ()  # the file may just need all its layers, and the whole step will tell
        return None

    def _excess(self, duel: Duel) -> str | None:
        """Only short steps are made at most of the corners, so there the reference's peak stands for a budget."""
        ours, theirs = duel.peak_bytes[duel.reference], duel.peak_bytes[duel.candidate]
        if theirs <= max(self._survey.memory_budget_bytes, with_margin(ours)):
            return None
        return f"peak memory is {mebibytes(theirs)}, and the incumbent's is {mebibytes(ours)}"

    def _require_lean(self, suspect: Draw) -> None:
        """The gaps in a heap may have made the candidate look heavy on this draw, so measure it properly."""
        with self._arena.duel(self.skipped) as duel:
            duel.try_draws([*proven_draws(self._manifest.sizes), suspect])
        if excess := self._excess(duel):
            raise Rejection("over_memory", f"With one layer of each kind, {excess}.")

    def _check(self, duel: Duel) -> None:
        survey, sizes = self._survey, self._manifest.sizes
        duel.try_stresses([survey.draws(stress) for stress in survey.stresses])
        duel.try_draws(proven_draws(sizes), is_inspected=True)
        duel.try_draws(unseen_draws(sizes) if self._arena.reference and self._tries_left > 0 else [])
        duel.require_fresh_outputs()
        if self._manifest.halves and not survey.take_turns:
            duel.require_separate_calls()
