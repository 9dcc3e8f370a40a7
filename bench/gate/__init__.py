"""The gate: a candidate passes if it is byte-equal to the incumbent, reliably faster, and within memory."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from statistics import median
from typing import Any

from bench import decision, mfu
from bench.decision import PromotionRule
from bench.gate import quick, static_check
from bench.gate.arena import Arena
from bench.gate.branches import require_refusal
from bench.gate.duel import Timing, Unexplained
from bench.gate.hearing import Hearing
from bench.gate.remembering import Remembered
from bench.gate.safety import Inspection, Sample, Unsafe, changes_memory_handling
from bench.gate.stand_ins import open_stand_in
from bench.gate.survey import Survey, survey
from bench.gate.waits import Unchecked, require_waits
from bench.options import GateOptions
from bench.result import Profile, Rejection, Result, TrialResult, Verdict, mebibytes
from bench.side import SIDE_MODULE, Allowance, Draw, Side
from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest, changed_conditions
from flatstep.files.rank_files import RankFiles
from flatten.control.baseline import ensure_baseline, flatten, has_own_work, restart_if_changed
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.workers.team import TeamFailure

_CLOCK_TOLERANCE_S = 2e-4
_MOST_MEASURED_PAIRS = 8  # of a costly step
_OPENING_PAIRS = {False: 12, True: 2}  # by whether the step is costly. Nothing is decided on them.
_ON_STAND_INS = "This is from stand-in data, which has the shapes, the masks and the ignored labels of the user's."
_ZEROS_OF_STAND_INS = (
    "This is from random stand-ins for the user's weights and data. Zeros that follow from masks and labels are as in "
    "the user's data. Those that follow from values, as where a softmax underflows, may not be."
)
_HIDDEN = "A promoted patch fails. Its message is not shown, since it could hold your data."
_ONLY_ON_REAL_DATA = (
    "The candidate failed on the user's data, and not in the same way on stand-in data with the same shapes, masks and "
    "ignored labels. So it depends on the values. Its message is not shown, since it could hold them."
)


class Stale(FlatstepError):
    """The stored files no longer do what eager does."""

    def __init__(self, finding: str, restart: str, is_mismatch: bool) -> None:
        super().__init__(
            f"{finding}\nUndo that change, or move the old files to superseded/ and begin anew: {restart}\n"
            "The next `flatstep loop` then carries their patches over."
        )
        self.finding, self.is_mismatch = finding, is_mismatch


def open_gate(session: Session, options: GateOptions, *, may_restart: bool = False) -> "Gate":
    """Flatten first if the files are missing, or if they are stale and no work would be lost.

    With `may_restart`, optimized files that a change has outdated move to `superseded/`.
    """
    ensure_baseline(session, may_restart=may_restart)
    try:
        return Gate(session, options)
    except Stale as stale:
        if not has_own_work(session):
            session.say("The files no longer do what eager does and hold no promotion, so they are flattened again")
            flatten(session)
        elif not (may_restart and restart_if_changed(session, stale.finding, stale.is_mismatch)):
            raise
    return Gate(session, options)


def has_patches(files: RankFiles) -> bool:
    """Whether anything else than a built-in rewrite has been promoted onto them."""
    origins = Manifest.of(files).origins or {}
    return any(line not in origins or origins[line].patches for line in files.header.splitlines())


def _overstates_gain(timing: Timing) -> bool:
    """Whether the controller's clock misses more than half of the gain that the workers report."""
    both = list(zip(timing.reference, timing.candidate, strict=True))
    claimed_s = median(a.seconds - b.seconds for a, b in both)
    unseen = [(a.seconds - b.seconds) - (a.controller_seconds - b.controller_seconds) for a, b in both]
    return claimed_s > 0 and decision.median_interval(unseen, 0.99).low > max(claimed_s / 2, _CLOCK_TOLERANCE_S)


def _with_cause(rejection: Unexplained, inspection: Inspection) -> Rejection:
    """With a fault of memory on top, if an inspection of its draw finds one."""
    try:
        inspection.run([Sample(rejection.draw)] * 2)
    except Unsafe as fault:
        return Rejection(rejection.verdict, f"{fault}\n{rejection}")
    except Rejection:
        pass  # it says no more than the first one
    return rejection


class Gate:
    """Decides whether a candidate is byte-equal, within memory and faster."""

    PRELOADS = (SIDE_MODULE,)
    """What a session's workers should import before they fork."""

    def __init__(self, session: Session, options: GateOptions) -> None:
        """Size the limits on the baseline, and prove the optimized files against eager as things are today.

        Candidates are compared with the incumbent, so this proof is what ties each of them to eager.
        """
        self._session, self._options = session, options
        self.rule = PromotionRule(options.promote_runs, options.min_speedup)
        self.manifest = session.manifest(session.stored.optimized)
        self.changes: list[str] = []
        self._built: set[str] = set()
        """The digests of the files whose kernels a trial has built."""
        files = session.read(session.stored.optimized)
        self.survey = self._survey(files)
        self.changes = changed_conditions(self.manifest.conditions, self.survey.conditions)
        if self.changes:
            session.say(f"Since the files were proven, {'; '.join(self.changes)}")
        self._set_timeouts(self.survey.step_s)
        if (known := self._remembered.known(files)) and known.against_eager:
            session.say(
                "The files, the model and the machine are as they were when the files were checked against eager"
            )
            self.opening = known.against_eager
        elif (
            known
            and session.has_flattened
            and self.manifest.is_costly
            and files == session.read(session.stored.flattened)
        ):
            # Flattening has just compared the whole step with eager, and the survey has timed it.
            feedback = "Byte-equal. The baseline runs eager's own ops, and was not timed against it."
            self.opening = Result(verdict="inconclusive", feedback=feedback, **self._speed(self.survey.step_s))
            self._remembered.keep(files, against_eager=self.opening)
        else:
            session.say("Checking the optimized files against eager")
            self.opening = self._measure(files, 1, _OPENING_PAIRS[self.manifest.is_costly])
        assert self.opening.step_time_ms
        self._set_timeouts(self.opening.step_time_ms / 1e3)

    def judge(self, incumbent: RankFiles, candidate: RankFiles) -> Result:
        try:
            result = self._judge(incumbent, candidate)
        except Rejection as rejection:
            return self._fit_to_tell(rejection, lambda gate: gate._judge(incumbent, candidate)).result()
        if result.verdict == "faster" and self._remembered.known(incumbent):
            self._remembered.keep(candidate)
        return result

    def _fit_to_tell(self, rejection: Rejection, repeat: Callable[["Gate"], object]) -> Rejection:
        """What a candidate has written while it held a user's data is dropped, and asked for again on stand-ins."""
        if rejection.is_own_text or not self._session.is_private:
            return rejection
        try:
            repeat(self._on_stand_ins)
        except Rejection as again:
            if again.verdict == rejection.verdict:
                return Rejection(again.verdict, f"{again}\n{_ON_STAND_INS}")
        except FlatstepError:  # the model may refuse them
            pass
        return Rejection(rejection.verdict, _ONLY_ON_REAL_DATA)

    @cached_property
    def _on_stand_ins(self) -> "Gate":
        twin = copy(self)
        twin._session, twin.rule = open_stand_in(self._session), replace(self.rule, timings=1)
        twin.survey = replace(self.survey, stresses=list(self.survey.stresses), other_branches=[])
        return twin

    def _judge(self, incumbent: RankFiles, candidate: RankFiles) -> Result:
        """Raises `Rejection`."""
        with Inspection(self._session, candidate, self._allowance) as inspection:
            return self._judge_with(incumbent, candidate, inspection)

    def _judge_with(self, incumbent: RankFiles, candidate: RankFiles, inspection: Inspection) -> Result:
        verdict: Verdict | None = None
        is_suspect = changes_memory_handling(incumbent, candidate)
        try:
            static_check.require_acceptable(incumbent, candidate, bool(self.manifest.halves))
            self._require_waits(incumbent, candidate)
            hearing = Hearing(self._arena(incumbent, candidate, self._allowance), self.rule, inspection)
            for skipped in {(), hearing.skipped} if is_suspect and self.survey.has_spare_room else ():
                inspection.load_ahead(skipped)
            while verdict is None:
                number = len(hearing.timings) + 1
                timing = hearing.time(f"Timing {number} of {max(number, self.rule.timings)}")
                self._audit(timing)
                for draw in self.survey.other_branches if number == 1 else []:
                    require_refusal(self._session, candidate, self._allowance, draw)
                if _overstates_gain(timing):
                    return self._second_opinion(hearing)
                verdict = self.rule.verdict([each.pairs for each in hearing.timings])
            note = inspection.sanitize() if verdict == "faster" else ""
        except Unexplained as rejection:
            raise (_with_cause(rejection, inspection) if is_suspect else rejection) from None
        result = self._result(verdict, hearing.timings)
        result.feedback += note
        if verdict == "inconclusive":
            result.feedback += f" It takes {self.rule.min_speedup:g}x in every run and an interval above 1."
            result.feedback += " This is a near miss: combine it with other gains." if (result.speedup or 0) > 1 else ""
        return result

    def try_out(self, incumbent: RankFiles, candidate: RankFiles | None, snippet: str | None = None) -> TrialResult:
        """A quick trial, which never has recorded data. A snippet runs beside the candidate, if there is one."""
        self._session.require_sandbox()
        try:
            gate = self._on_stand_ins if self._session.is_private else self
        except (FlatstepError, OSError) as error:  # its words come from the real data's workers, so they are not kept
            self._session.say(f"No stand-ins could be made. {error}")
            return TrialResult(verdict="crash", feedback="No stand-in data could be made, so no trial can run.")
        arena, tried = gate._arena(incumbent, candidate or incumbent, self._allowance), None
        if candidate:
            try:
                static_check.require_acceptable(incumbent, candidate, bool(self.manifest.halves))
            except Rejection as rejection:
                return TrialResult(verdict=rejection.verdict, feedback=str(rejection))
            tried = quick.try_candidate(arena)
            self._built |= {incumbent.digest, candidate.digest}
        if tried and not (snippet and tried.verdict in ("equal", "mismatch")):
            return tried
        ran = quick.run_snippet(arena, snippet or "", arena.candidate.digest in self._built)
        self._built.add(arena.candidate.digest)
        return tried.model_copy(update={"output": ran.output}) if tried else ran

    def check(self, incumbent: RankFiles, candidate: RankFiles) -> None:
        """A few untimed calls, which prove too little for a promotion. Raises `Rejection`."""
        try:
            self._check(incumbent, candidate)
        except Rejection as rejection:
            raise self._fit_to_tell(rejection, lambda gate: gate._check(incumbent, candidate)) from None

    def _check(self, incumbent: RankFiles, candidate: RankFiles) -> None:
        static_check.require_acceptable(incumbent, candidate, bool(self.manifest.halves))
        with self._arena(incumbent, candidate, self._allowance).duel() as duel:
            duel.warm_up()

    def measure(self, files: RankFiles, timings: int | None = None) -> Result:
        """`files` against eager, afresh. It is an error if they are not byte-equal."""
        if self.manifest.is_costly:
            return self._measure(files, timings or 1, _MOST_MEASURED_PAIRS, not self._may_spell_out_data(files))
        return self._measure(files, timings or self.rule.timings, math.inf)

    def as_proven(self, files: RankFiles) -> RankFiles:
        """`files` with a manifest that records the conditions under which they have just passed."""
        if not self.changes:
            return files
        manifest = self.manifest.model_copy(update={"conditions": self.survey.conditions})
        if self.survey.peak.source == "measured":
            manifest.measured_peak_tflops = self.survey.peak.tflops
        return manifest.within(files)

    def profile(self, files: RankFiles) -> Profile:
        """Where rank 0's time goes."""
        if (known := self._remembered.known(files)) and known.profile:
            return known.profile
        session = self.session_for(files)
        with session.staged(files) as folder, Side(session, self._allowance) as side:
            side.load(folder)
            profile = self._profile(side)
        profile.text += "" if session is self._session else f"\n{_ZEROS_OF_STAND_INS}"
        if known:
            self._remembered.keep(files, profile=profile)
        return profile

    def session_for(self, files: RankFiles, is_edited: bool = False) -> Session:
        """Where to run `files` if a text that is made there will be kept, such as the names in a profile."""
        if not (is_edited or has_patches(files)):
            return self._session
        self._session.require_sandbox()
        return self._on_stand_ins._session if self._session.is_private else self._session

    def _may_spell_out_data(self, files: RankFiles) -> bool:
        return self._session.is_private and has_patches(files)

    def _profile(self, side: Side) -> Profile:
        self._session.status("Profiling the step")
        if side.calls:
            side.team.call("prepare", side.allowance.setup_s, seed=new_seed(), stress="ordinary")
        else:
            side.call(Draw(new_seed()))
        return side.profile((self.opening.step_time_ms or 1) / 1e3, self.survey.peak.tflops, self.manifest.is_costly)

    def _survey(self, files: RankFiles) -> Survey:
        """It is made once for a baseline, and proves the optimized `files` too if they are that baseline."""
        session, manifest = self._session, self.manifest
        baseline = session.read(session.stored.flattened)
        skippable = session.skippable_layers(session.stored.flattened)
        self._remembered = Remembered(session, manifest, skippable)
        findings, free_bytes = self._remembered.findings, self._remembered.free_bytes
        if findings is None:
            try:
                findings, free_bytes = survey(session, manifest, skippable, beside_eager=files == baseline)
            except TeamFailure as failure:
                raise self._stale("flattened", str(failure)) from None
            self._remembered.keep_findings(findings)
            if findings.equals_eager:
                self._remembered.keep(baseline)
        for note in findings.notes:
            session.say(note)
        peak = mfu.choose_peak(manifest, findings.conditions["device"], session.stored.settings.peak_tflops)
        return Survey.of(replace(findings, peak=peak or findings.peak), session, free_bytes, self._options.max_memory)

    def _measure(self, files: RankFiles, timings: int, most_pairs: float, profiles: bool = False) -> Result:
        """With `profiles`, the files are profiled too, while their processes are still warm."""
        known, learnt = self._remembered.known(files), dict[str, Result | Profile]()

        def take_profile(side: Side) -> None:
            if profiles and not (known and known.profile) and not learnt:
                with suppress(TeamFailure):  # `profile` then tries again, and reports it
                    learnt["profile"] = self._profile(side)

        # Against eager nothing is to be decided. So noise lengthens only a costly step's timing, which has few pairs.
        rule = self.rule if self.manifest.is_costly else replace(self.rule, min_speedup=math.inf)
        hearing = Hearing(self._arena(None, files, self._generous_allowance), rule)
        hearing.is_checked = known is not None
        try:
            for number in range(1, timings + 1):
                hearing.time(f"Timing against eager, {number} of {timings}", most_pairs, take_profile)
        except Rejection as rejection:
            is_hidden = self._may_spell_out_data(files) and not rejection.is_own_text
            raise self._stale(
                "optimized", _HIDDEN if is_hidden else str(rejection), rejection.verdict == "mismatch"
            ) from None
        pairs = [timing.pairs for timing in hearing.timings]
        result = self._result(self.rule.verdict(pairs) or self.rule.verdict_so_far(pairs), hearing.timings)
        self._remembered.keep(files, against_eager=result, **learnt)
        return result

    def _arena(self, reference: RankFiles | None, candidate: RankFiles, allowance: Allowance) -> Arena:
        if has_patches(candidate):
            self._session.require_sandbox()
        generous = self._generous_allowance
        return Arena(self._session, self.manifest, self.survey, reference, candidate, allowance, generous)

    def _require_waits(self, incumbent: RankFiles, candidate: RankFiles) -> None:
        """Before any other call, in which a race would show or not by luck."""
        try:
            require_waits(self._session, candidate, self._allowance, self.manifest.sizes)
        except Unchecked:
            self._check(incumbent, candidate)  # if it also fails when it is not watched, that gives better feedback
            raise

    def _second_opinion(self, hearing: Hearing) -> Result:
        """Clocks that disagree rule out a promotion. A busy machine does that now and then; a patched clock, always."""
        timing = hearing.time("Timing again, since the clocks disagree")
        if _overstates_gain(timing):
            feedback = "The controller's clock does not show the gain that the workers report."
            raise Rejection("refused", feedback, is_own_text=True)
        result = self._result("inconclusive", [timing])
        result.feedback += " In another run the controller's clock did not show the gain, as happens on a busy machine."
        return result

    def _set_timeouts(self, step_s: float) -> None:
        call_s = self._options.timeout or max(10.0, 20 * step_s)
        setup_s = self._options.setup_timeout or max(60.0, 6 * call_s, 20 * step_s)
        self._generous_allowance = Allowance(10 * setup_s, 10 * setup_s)  # for trusted code: eager and the incumbent
        self._allowance = Allowance(call_s, setup_s, self.survey.growth_cap_bytes)

    def _stale(self, which: str, feedback: str, is_mismatch: bool = False) -> Stale:
        stored = self._session.stored
        cause = "; ".join(self.changes) or "the model's code or the files have changed"
        finding = f"The {which} files of {stored} no longer do what eager does ({cause}).\n{feedback}"
        return Stale(finding, stored.flatten_command("--restart"), is_mismatch)

    def _audit(self, timing: Timing) -> None:
        """Reject what only a whole timing shows."""
        stored, budget_bytes = self._session.stored, self.survey.memory_budget_bytes
        peak_bytes = max(call.peak_bytes for call in timing.candidate)
        if peak_bytes > budget_bytes:
            feedback = f"Peak memory is {mebibytes(peak_bytes)}, and the budget is {mebibytes(budget_bytes)}."
            raise Rejection("over_memory", feedback, is_own_text=True)
        cores = median(call.cpu_seconds / call.seconds for call in timing.candidate)
        if str(stored.target) == "cpu" and cores > stored.settings.threads + 0.25:
            feedback = f"step keeps {cores:.1f} cores busy, and threads is {stored.settings.threads}."
            raise Rejection("refused", feedback, is_own_text=True)

    def _result(self, verdict: Verdict, timings: list[Timing]) -> Result:
        pairs = [pair for timing in timings for pair in timing.pairs]
        confidence = decision.confidence_for(len(pairs))
        gain, by_timing = (
            decision.speedup(pairs, confidence),
            [decision.speedup(timing.pairs).value for timing in timings],
        )
        typical = [pair for timing in timings for pair in timing.pairs[:: timing.sizes]]
        step_s = median(pair.candidate_s for pair in typical)
        bounded = gain.low > 0
        interval = f"{confidence:.1%} interval {gain.low:.3f} to {gain.high:.3f}" if bounded else "no interval"
        feedback = (
            f"Byte-equal, {gain.value:.3f}x ({interval}; {len(pairs)} pairs; "
            f"by run {', '.join(f'{value:.3f}' for value in by_timing)})."
        )
        if self.survey.take_turns:
            feedback += " The two sides took turns, since they do not fit the device together."
        if self._session.stored.target.one_card:
            feedback += " This is a test with all ranks on one card, so the times say nothing about several."
        return Result(
            verdict=verdict,
            feedback=feedback,
            speedup=gain.value,
            interval=(gain.low, gain.high) if bounded else None,
            run_speedups=by_timing,
            pairs=len(pairs),
            noise=decision.noise(pairs),
            reference_step_time_ms=median(pair.reference_s for pair in typical) * 1e3,
            peak_memory_bytes=max(call.peak_bytes for timing in timings for call in timing.candidate),
            reference_peak_memory_bytes=max(call.peak_bytes for timing in timings for call in timing.reference),
            took_turns=self.survey.take_turns,
            **self._speed(step_s),
        )

    def _speed(self, step_s: float) -> dict[str, Any]:
        """The fields of a result that follow from the time of a typical step."""
        flops, is_test = self.manifest.flops_per_rank, self._session.stored.target.one_card
        return {
            "step_time_ms": step_s * 1e3,
            "tflops": None if is_test else mfu.tflops(flops, step_s),
            "mfu": None if is_test else mfu.mfu_percent(flops, step_s, self.survey.peak.tflops),
        }
