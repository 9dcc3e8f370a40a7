"""The gate: a candidate passes if it is byte-equal to the incumbent, reliably faster, and within memory."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median

from bench import decision, mfu
from bench.decision import PromotionRule
from bench.gate import static_check
from bench.gate.branches import require_refusal
from bench.gate.duel import Duel, Timing, Unexplained
from bench.gate.safety import Inspection, Sample, Unsafe, changes_memory_handling
from bench.gate.sizes import proven_draws, unseen_draws
from bench.gate.survey import drop_stress, survey
from bench.gate.waits import Unchecked, require_waits
from bench.options import GateOptions
from bench.result import Rejection, Result, Verdict, mebibytes
from bench.side import SIDE_MODULE, Allowance, Draw, Side
from flatten.control.baseline import ensure_baseline, flatten, has_own_work, restart_if_changed
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.errors import FlatstepError
from flatten.store.manifest import changed_conditions
from flatten.store.rank_files import RankFiles, manifest_name
from flatten.workers.team import TeamFailure

_CLOCK_TOLERANCE_S = 2e-4
_SIZE_TRIES = 4


class Stale(FlatstepError):
    """The stored files no longer do what eager does."""

    def __init__(self, finding: str, restart: str, is_mismatch: bool) -> None:
        super().__init__(
            f"{finding}\nUndo that change, or move the old files to superseded/ and begin anew: {restart}\n"
            "The next `flatstep loop` then carries their patches over."
        )
        self.finding, self.is_mismatch = finding, is_mismatch


class _Borderline(Exception):
    """On this stress the model runs as traced on some draws only, and the survey met one of those."""


class _Unserved(Exception):
    """The incumbent does not run at a size that was drawn, so that size says nothing of the candidate."""


class _DeviceFault(Exception):
    """The candidate's GPU faulted, on `draw` if that is known."""

    def __init__(self, message: str, draw: Draw | None) -> None:
        super().__init__(message)
        self.draw = draw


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
        try:
            self.survey = survey(session, self.manifest, options.max_memory)
        except TeamFailure as failure:
            raise self._stale("flattened", str(failure)) from None
        self.changes = changed_conditions(self.manifest.conditions, self.survey.conditions)
        if self.changes:
            session.say(f"Since the files were proven, {'; '.join(self.changes)}")
        self._set_timeouts(self.survey.step_s)
        session.say("Checking the optimized files against eager")
        self.opening = self.measure(session.read(session.stored.optimized), timings=1)
        assert self.opening.step_time_ms
        self._set_timeouts(self.opening.step_time_ms / 1e3)

    def judge(self, incumbent: RankFiles, candidate: RankFiles) -> Result:
        with Inspection(self._session, candidate, self._allowance) as inspection:
            return self._judge(incumbent, candidate, inspection)

    def _judge(self, incumbent: RankFiles, candidate: RankFiles, inspection: Inspection) -> Result:
        timings: list[Timing] = []
        verdict: Verdict | None = None
        is_suspect = changes_memory_handling(incumbent, candidate)
        try:
            static_check.require_acceptable(incumbent, candidate, bool(self.manifest.halves))
            self._require_waits(incumbent, candidate)
            if is_suspect and self.survey.has_spare_room:
                inspection.load_ahead()
            while verdict is None:
                timings.append(self._time(incumbent, candidate, self._allowance, not timings, inspection))
                self._audit(timings[-1])
                for draw in self.survey.other_branches if len(timings) == 1 else []:
                    require_refusal(self._session, candidate, self._allowance, draw)
                if _overstates_gain(timings[-1]):
                    return self._second_opinion(incumbent, candidate)
                verdict = self.rule.verdict([timing.pairs for timing in timings])
            note = inspection.sanitize() if verdict == "faster" else ""
        except Unexplained as rejection:
            return (_with_cause(rejection, inspection) if is_suspect else rejection).result()
        except Rejection as rejection:
            return rejection.result()
        result = self._result(verdict, timings)
        result.feedback += note
        if verdict == "inconclusive":
            result.feedback += f" It takes {self.rule.min_speedup:g}x in every run and an interval above 1."
            result.feedback += " This is a near miss: combine it with other gains." if (result.speedup or 0) > 1 else ""
        return result

    def check(self, incumbent: RankFiles, candidate: RankFiles) -> None:
        """A few untimed calls, which prove too little for a promotion. Raises `Rejection`."""
        static_check.require_acceptable(incumbent, candidate, bool(self.manifest.halves))
        with self._duel(incumbent, candidate, self._allowance) as duel:
            duel.warm_up(())

    def measure(self, files: RankFiles, timings: int | None = None) -> Result:
        """`files` against eager, in every one of the timings. It is an error if they are not byte-equal."""
        try:
            made = [
                self._time(None, files, self._generous_allowance, not n) for n in range(timings or self.rule.timings)
            ]
        except Rejection as rejection:
            raise self._stale("optimized", str(rejection), rejection.verdict == "mismatch") from None
        return self._result(self.rule.verdict([timing.pairs for timing in made]) or "inconclusive", made)

    def as_proven(self, files: RankFiles) -> RankFiles:
        """`files` with a manifest that records the conditions under which they have just passed."""
        if not self.changes:
            return files
        manifest = self.manifest.model_copy(update={"conditions": self.survey.conditions})
        if self.survey.peak.source == "measured":
            manifest.measured_peak_tflops = self.survey.peak.tflops
        return replace(files, support=files.support | {manifest_name(files.name): manifest.text().encode()})

    def profile(self, files: RankFiles) -> str:
        """Where rank 0's time goes."""
        with self._session.staged(files) as folder, Side(self._session, self._allowance) as side:
            side.load(folder)
            side.call(Draw(new_seed()))
            return side.profile((self.opening.step_time_ms or 1) / 1e3).text

    def _require_waits(self, incumbent: RankFiles, candidate: RankFiles) -> None:
        """Before any other call, in which a race would show or not by luck."""
        try:
            require_waits(self._session, candidate, self._allowance, self.manifest.sizes)
        except Unchecked:
            self.check(incumbent, candidate)  # if it also fails when it is not watched, that gives better feedback
            raise

    def _second_opinion(self, incumbent: RankFiles, candidate: RankFiles) -> Result:
        """Clocks that disagree rule out a promotion. A busy machine does that now and then; a patched clock, always."""
        timing = self._time(incumbent, candidate, self._allowance, is_first=False)
        if _overstates_gain(timing):
            raise Rejection("refused", "The controller's clock does not show the gain that the workers report.")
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

    def _time(
        self,
        reference: RankFiles | None,
        candidate: RankFiles,
        allowance: Allowance,
        is_first: bool,
        inspection: Inspection | None = None,
        tries_left: int = _SIZE_TRIES,
    ) -> Timing:
        """The first timing of a candidate brings the stresses, the sizes, and the `inspection` if there is one."""
        sizes = self.manifest.sizes
        inspects_first = self.survey.has_spare_room and not self.survey.take_turns
        try:
            with self._duel(reference, candidate, allowance) as duel:
                duel.warm_up([self.survey.draws(stress) for stress in self.survey.stresses] if is_first else ())
                if is_first:
                    duel.try_sizes(proven_draws(sizes), is_inspected=True)
                    duel.try_sizes(unseen_draws(sizes) if reference and tries_left else [])
                    duel.require_fresh_outputs()
                if is_first and self.manifest.halves and not self.survey.take_turns:
                    duel.require_separate_calls()
                if is_first and inspection and inspects_first:
                    inspection.run(duel.samples)
                # Against eager nothing is to be decided, so noise does not lengthen the timing.
                rule = self.rule if reference else replace(self.rule, min_speedup=math.inf)
                timing = duel.time(rule, self._session.say if is_first else None)
                if is_first and reference:  # a candidate may turn to static buffers once it has warmed up
                    duel.require_fresh_outputs()
            if is_first and inspection and not inspects_first:  # only now is there room for it
                inspection.run(duel.samples)
            return timing
        except _Borderline as stress:
            drop_stress(self._session, self.survey.stresses, str(stress))
            return self._time(reference, candidate, allowance, is_first, inspection)
        except _Unserved:
            return self._time(reference, candidate, allowance, is_first, inspection, tries_left - 1)

    @contextmanager
    def _duel(self, reference: RankFiles | None, candidate: RankFiles, allowance: Allowance) -> Iterator[Duel]:
        """In fresh processes. The candidate's failures become rejections."""
        try:
            with self._both_sides(reference, candidate, allowance) as duel:
                yield duel
        except _DeviceFault as fault:
            raise Rejection("crash", self._locate(fault, candidate, allowance)) from None

    def _locate(self, fault: _DeviceFault, files: RankFiles, allowance: Allowance) -> str:
        """Kernels run after their line has returned, so a later line reports a fault. Repeat it, waiting for each."""
        with self._session.staged(files) as folder, Side(self._session, allowance, blocking_launches=True) as side:
            try:
                side.load(folder)
                for _ in range(2):
                    side.call(fault.draw or Draw(new_seed()))
            except TeamFailure as failure:
                return f"{failure}\nThis is from a second run with blocking launches, so it names the line at fault."
        return f"{fault}\nThe line may be a later one. With blocking launches it did not happen, which suggests a race."

    @contextmanager
    def _both_sides(self, reference: RankFiles | None, candidate: RankFiles, allowance: Allowance) -> Iterator[Duel]:
        session, sizes = self._session, self.manifest.sizes
        with ExitStack() as stack:

            def staged(files: RankFiles) -> Path:
                return stack.enter_context(session.staged(files))

            ours = stack.enter_context(Side(session, self._generous_allowance))
            theirs = stack.enter_context(Side(session, allowance))
            try:
                if reference:
                    ours.load(staged(reference))
                theirs.load(staged(candidate))
                on_cpu = session.stored.target.device_type == "cpu"
                yield Duel(ours, theirs, self.survey.take_turns, sizes.mix if sizes else (), on_cpu)
            except TeamFailure as failure:
                # A model may refuse a draw. Against eager, only a branch shows that it is not the files' fault.
                is_ours = failure.team is ours.team
                draw = ours.unfinished if is_ours and failure.cause in ("branch", "code", "device") else None
                if not reference and failure.cause == "branch":
                    draw = theirs.unfinished
                if draw and draw.stress not in ("ordinary", "moved"):
                    raise _Borderline(draw.stress) from None
                if draw and sizes and draw.sizes not in (None, *sizes.corners, *sizes.mix):
                    raise _Unserved from None
                # Where the sides share a device, either may be the one to find it full.
                if failure.cause == "memory" and reference:
                    raise Rejection("over_memory", str(failure)) from None
                if is_ours and session.pool.is_warm:
                    raise FlatstepError(
                        f"The {'incumbent' if reference else 'eager model'} failed. {failure}"
                    ) from None
                # NCCL's watchdog aborts a process whose GPU has faulted.
                has_died = (failure.kind, failure.cause) == ("crash", "silence")
                if failure.cause == "device" or (has_died and session.stored.target.device_type == "cuda"):
                    raise _DeviceFault(str(failure), theirs.unfinished) from None
                if has_died and (failure.status or 0) < 0:  # a spoilt heap can kill a later call than the one at fault
                    raise Unexplained("crash", str(failure), theirs.unfinished or Draw(new_seed())) from None
                raise Rejection(failure.kind, str(failure)) from None

    def _audit(self, timing: Timing) -> None:
        """Reject what only a whole timing shows."""
        stored, budget_bytes = self._session.stored, self.survey.memory_budget_bytes
        peak_bytes = max(call.peak_bytes for call in timing.candidate)
        if peak_bytes > budget_bytes:
            feedback = f"Peak memory is {mebibytes(peak_bytes)}, and the budget is {mebibytes(budget_bytes)}."
            raise Rejection("over_memory", feedback)
        cores = median(call.cpu_seconds / call.seconds for call in timing.candidate)
        if str(stored.target) == "cpu" and cores > stored.settings.threads + 0.25:
            raise Rejection("refused", f"step keeps {cores:.1f} cores busy, and threads is {stored.settings.threads}.")

    def _result(self, verdict: Verdict, timings: list[Timing]) -> Result:
        pairs = [pair for timing in timings for pair in timing.pairs]
        gain, by_timing = decision.speedup(pairs), [decision.speedup(timing.pairs).value for timing in timings]
        typical = [pair for timing in timings for pair in timing.pairs[:: timing.sizes]]
        step_s = median(pair.candidate_s for pair in typical)
        bounded = gain.low > 0
        interval = f"{decision.CONFIDENCE:.1%} interval {gain.low:.3f} to {gain.high:.3f}" if bounded else "no interval"
        feedback = (
            f"Byte-equal, {gain.value:.3f}x ({interval}; {len(pairs)} pairs; "
            f"by run {', '.join(f'{value:.3f}' for value in by_timing)})."
        )
        if self.survey.take_turns:
            feedback += " The two sides took turns, since they do not fit the device together."
        flops, is_test = self.manifest.flops_per_rank, self._session.stored.target.one_card
        if is_test:
            feedback += " This is a test with all ranks on one card, so the times say nothing about several."
        return Result(
            verdict=verdict,
            feedback=feedback,
            speedup=gain.value,
            interval=(gain.low, gain.high) if bounded else None,
            run_speedups=by_timing,
            pairs=len(pairs),
            noise=decision.noise(pairs),
            step_time_ms=step_s * 1e3,
            reference_step_time_ms=median(pair.reference_s for pair in typical) * 1e3,
            tflops=None if is_test else mfu.tflops(flops, step_s),
            mfu=None if is_test else mfu.mfu_percent(flops, step_s, self.survey.peak.tflops),
            peak_memory_bytes=max(call.peak_bytes for timing in timings for call in timing.candidate),
            reference_peak_memory_bytes=max(call.peak_bytes for timing in timings for call in timing.reference),
            took_turns=self.survey.take_turns,
        )
