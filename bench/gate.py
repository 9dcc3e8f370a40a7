"""The gate: a candidate passes if it is byte-equal to the incumbent, reliably faster, and within memory."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench import decision, mfu, static_check
from bench.contestant import Contestant, Draw, Limits
from bench.decision import Rule
from bench.duel import Duel, Run
from bench.options import GateOptions
from bench.result import BYTE_EQUAL, Rejection, Result, Verdict, mebibytes
from flatten.errors import FlatstepError
from flatten.manifest import changed_conditions
from flatten.rank_files import RankFiles, rank_file_name
from flatten.redaction import redact
from flatten.session import Session, new_seed
from flatten.workers.team import TeamFailure

_PROBES = ("moved", "tiny", "huge", "nonfinite")
_MEMORY_MARGIN_BYTES = 256 << 20
_CLOCK_TOLERANCE_S = 2e-4
_OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|std::bad_alloc")


class Gate:
    PRELOADS = ("bench.worker.side",)
    """What a session's workers should import before they fork."""

    def __init__(self, session: Session, options: GateOptions) -> None:
        """Size the limits on the baseline, and prove the optimized files against eager as things are today.

        Candidates are compared with the incumbent, so this proof is what ties each of them to eager.
        """
        self._session, self._options = session, options
        self.rule = Rule(options.promote_runs, options.min_speedup)
        self._manifest = session.manifest(session.stored.optimized)
        self._survey()
        session.say("Checking the optimized files against eager")
        self.opening = self.measure(session.read(session.stored.optimized), runs=1)
        assert self.opening.step_time_ms
        self._set_timeouts(self.opening.step_time_ms / 1e3)

    def judge(self, incumbent: RankFiles, candidate: RankFiles) -> Result:
        for rank, source in enumerate(candidate.sources):
            if reason := static_check.refusal(
                candidate.header + source, rank_file_name(candidate.name, rank)
            ):
                return Result(verdict="refused", feedback=redact(reason))
        return self._compare(incumbent, candidate, self.rule, self._limits, self.memory_budget_bytes)

    def measure(self, files: RankFiles, runs: int | None = None) -> Result:
        """`files` against eager. It is an error if they are not byte-equal."""
        rule = Rule(runs or self.rule.runs, self.rule.min_speedup)
        limits = Limits(self._limits.setup_s, 10 * (self._limits.setup_s or 0))
        result = self._compare(None, files, rule, limits, budget_bytes=None)
        if result.verdict not in BYTE_EQUAL:
            raise self._stale("optimized", result.feedback)
        return result

    def profile(self, files: RankFiles) -> str:
        """Where rank 0's time goes."""
        steps = max(1, min(5, int(200 / (self.opening.step_time_ms or 1))))
        with self._session.staged(files) as folder, Contestant(self._session, self._limits) as side:
            side.load(folder)
            side.call(Draw(new_seed()))
            summary: str = side.team.call("profile", steps=steps)[0]
        return summary

    def _survey(self) -> None:
        """Learn from the baseline alone: its memory, the device, and the probes that it can take."""
        session = self._session
        self.changes: list[str] = []
        self._probes = list(_PROBES)
        while True:
            probe = None
            try:
                with Contestant(session, Limits()) as side:
                    self._read_device(side)
                    side.load(session.stored.flattened)
                    calls = [side.call(Draw(new_seed())) for _ in range(2)]
                    for probe in self._probes:
                        side.call(Draw(new_seed(), probe))
                    free_bytes = side.release()
                break
            except TeamFailure as failure:
                if probe is None:
                    raise self._stale("flattened", str(failure)) from None
                self._probes.remove(probe)  # the model branches on such weights, or asserts against them
                session.say(
                    f"The model does not run on {probe} weights, so candidates are not checked on them"
                )
        peak_bytes = max(call.peak_bytes for call in calls)
        default_budget = peak_bytes + max(peak_bytes // 10, _MEMORY_MARGIN_BYTES)
        self.memory_budget_bytes = self._options.max_memory or default_budget
        # Beside this side's weights: the other side's, both steps, and the outputs that the warm-up holds.
        ranks_per_device = (
            session.stored.target.world_size if session.stored.target.device_type == "cpu" else 1
        )
        self.take_turns = 2.5 * ranks_per_device * peak_bytes > free_bytes
        self._set_timeouts(calls[-1].seconds)

    def _read_device(self, side: Contestant) -> None:
        manifest = self._manifest
        self.conditions = side.team.call("conditions")[0]
        self.changes = changed_conditions(manifest.conditions, self.conditions)
        if self.changes:
            self._session.say(f"Since the files were proven, {'; '.join(self.changes)}")
        peak = mfu.choose_peak(manifest, self.conditions["device"], self._session.stored.settings.peak_tflops)
        self.peak = peak or mfu.Peak(
            side.team.call("measure_peak_tflops", dtype=manifest.compute_dtype)[0], "measured"
        )

    def _set_timeouts(self, step_s: float) -> None:
        call_s = self._options.timeout or max(10.0, 20 * step_s)
        setup_s = self._options.setup_timeout or max(60.0, 6 * call_s, 20 * step_s)
        on_cpu = self._session.stored.target.device_type == "cpu"
        # Room for held outputs and loaded libraries. A GPU's allocator fails by itself, so that cap is the host's.
        self._limits = Limits(call_s, setup_s, self.memory_budget_bytes + (1 << 30) if on_cpu else 32 << 30)

    def _stale(self, which: str, feedback: str) -> FlatstepError:
        stored = self._session.stored
        cause = "; ".join(self.changes) or "the model's code or the files have changed"
        return FlatstepError(
            f"The {which} files of {stored} no longer do what eager does ({cause}).\n{feedback}\n"
            "Undo that change, or run `python -m flatten --restart`, which moves the old files to superseded/."
        )

    def _compare(
        self,
        reference: RankFiles | None,
        challenger: RankFiles,
        rule: Rule,
        limits: Limits,
        budget_bytes: int | None,
    ) -> Result:
        runs: list[Run] = []
        verdict: Verdict | None = None
        try:
            while verdict is None:
                runs.append(self._run(reference, challenger, rule, limits, () if runs else self._probes))
                self._audit(runs, budget_bytes)
                verdict = rule.verdict([run.pairs for run in runs])
        except Rejection as rejection:
            return Result(verdict=rejection.verdict, feedback=redact(str(rejection)))
        return self._result(verdict, runs, rule)

    def _run(
        self,
        reference: RankFiles | None,
        challenger: RankFiles,
        rule: Rule,
        limits: Limits,
        probes: Sequence[str],
    ) -> Run:
        session = self._session
        with ExitStack() as stack:

            def staged(files: RankFiles) -> Path:
                return stack.enter_context(session.staged(files))

            ours = stack.enter_context(Contestant(session, Limits(*[10 * (self._limits.setup_s or 0)] * 2)))
            theirs = stack.enter_context(Contestant(session, limits))
            try:
                if reference:
                    ours.load(staged(reference))
                theirs.load(staged(challenger))
                duel = Duel(ours, theirs, self.take_turns)
                duel.warm_up(probes)
                return duel.time(rule, session.say)
            except TeamFailure as failure:
                if failure.team is ours.team and session.pool.is_warm:
                    raise FlatstepError(
                        f"The {'incumbent' if reference else 'eager model'} failed. {failure}"
                    ) from None
                verdict = "over_memory" if _OUT_OF_MEMORY.search(str(failure)) else failure.kind
                raise Rejection(verdict, str(failure)) from None

    def _audit(self, runs: list[Run], budget_bytes: int | None) -> None:
        """Reject what only a whole run shows."""
        run, stored = runs[-1], self._session.stored
        peak_bytes = max(call.peak_bytes for call in run.challenger)
        if budget_bytes and peak_bytes > budget_bytes:
            feedback = f"Peak memory is {mebibytes(peak_bytes)}, and the budget is {mebibytes(budget_bytes)}."
            raise Rejection("over_memory", feedback)
        both = list(zip(run.reference, run.challenger, strict=True))
        claimed_s = median(a.seconds - b.seconds for a, b in both)
        unseen = [(a.seconds - b.seconds) - (a.controller_seconds - b.controller_seconds) for a, b in both]
        if claimed_s > 0 and decision.median_interval(unseen, 0.99).low > max(
            claimed_s / 2, _CLOCK_TOLERANCE_S
        ):
            raise Rejection(
                "refused", "The controller's clock does not show the gain that the workers report."
            )
        cores = median(call.cpu_seconds / call.seconds for call in run.challenger)
        if str(stored.target) == "cpu" and cores > stored.settings.threads + 0.25:
            raise Rejection(
                "refused", f"step keeps {cores:.1f} cores busy, and threads is {stored.settings.threads}."
            )

    def _result(self, verdict: Verdict, runs: list[Run], rule: Rule) -> Result:
        pairs = [pair for run in runs for pair in run.pairs]
        gain, by_run = decision.speedup(pairs), [decision.speedup(run.pairs).value for run in runs]
        step_s = median(pair.challenger_s for pair in pairs)
        bounded = gain.low > 0
        interval = (
            f"{decision.CONFIDENCE:.1%} interval {gain.low:.3f} to {gain.high:.3f}"
            if bounded
            else "no interval"
        )
        feedback = (
            f"Byte-equal, {gain.value:.3f}x ({interval}; {len(pairs)} pairs; "
            f"by run {', '.join(f'{value:.3f}' for value in by_run)})."
        )
        if verdict == "inconclusive":
            feedback += (
                f" It takes {rule.min_speedup:g}x in each of {rule.runs} runs and an interval above 1."
            )
            feedback += " This is a near miss: combine it with other gains." if gain.value > 1 else ""
        if self.take_turns:
            feedback += " The two sides took turns, since they do not fit the device together."
        return Result(
            verdict=verdict,
            feedback=feedback,
            speedup=gain.value,
            interval=(gain.low, gain.high) if bounded else None,
            run_speedups=by_run,
            pairs=len(pairs),
            noise=decision.noise(pairs),
            step_time_ms=step_s * 1e3,
            reference_step_time_ms=median(pair.reference_s for pair in pairs) * 1e3,
            tflops=mfu.tflops(self._manifest.flops_per_rank, step_s),
            mfu=mfu.mfu_percent(self._manifest.flops_per_rank, step_s, self.peak.tflops),
            peak_memory_bytes=max(call.peak_bytes for run in runs for call in run.challenger),
            reference_peak_memory_bytes=max(call.peak_bytes for run in runs for call in run.reference),
            took_turns=self.take_turns,
        )
