"""Run the modes side by side: in each round all take the same draw, in a new order."""

import math
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from bench import decision, mfu
from bench.compare.contender import JOB_MODULE, Contender, Step
from bench.compare.modes import MODES
from bench.compare.results import CONFIDENCE, Comparison, Figures, ModeResult
from flatstep.errors import FlatstepError
from flatstep.files.results import LOSS, differing, is_gradient
from flatten.control.baseline import ensure_baseline
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.workers.team import TeamFailure

PRELOADS = (JOB_MODULE,)

_LEAD_IN_S = 0.25
_LEAD_IN_STEPS = range(2, 51)


def lead_in_steps(device_type: str, step_s: float) -> int:
    """How many untimed steps come straight before each timed one.

    After an idle gap a GPU runs at higher clocks than training sustains, and its allocator needs more than one step
    to take back the memory that it has released.
    """
    if device_type == "cpu":
        return 0
    return min(max(math.ceil(_LEAD_IN_S / step_s), _LEAD_IN_STEPS[0]), _LEAD_IN_STEPS[-1])


class Race:
    """Eager always runs, since it is what the others are held against."""

    def __init__(self, session: Session, modes: list[str], warmup: int, steps: int) -> None:
        self._session, self._stored, self._modes = session, session.stored, modes
        self._warmup, self._steps = warmup, steps
        self._contenders: dict[str, Contender] = {}
        self._results = {mode: ModeResult() for mode in ("eager", *modes)}
        self._calls: dict[str, list[Step]] = {mode: [] for mode in self._results}
        self._flops: float | None = None
        self._lead_in = 0
        self._comparison = Comparison(
            target=str(self._stored.target), name=self._stored.name, settings=self._stored.settings, modes={}
        )

    def run(self, profiles: Path | None = None) -> Comparison:
        """With `profiles`, each mode is also profiled, and its traces go into that folder."""
        with ExitStack() as stack:
            self._start("eager", stack)
            self._survey()
            for mode, result in self._results.items():
                if mode != "eager" and not result.error:
                    with self._unless_it_fails(mode):
                        self._start(mode, stack)
            self._session.say(f"Timing {self._steps} steps of each mode")
            self._time()
            for mode in list(self._contenders):
                with self._unless_it_fails(mode):
                    self._summarize(mode, profiles)
        self._comparison.modes = {mode: self._results[mode] for mode in self._modes}
        return self._comparison

    @contextmanager
    def _unless_it_fails(self, mode: str) -> Iterator[None]:
        try:
            yield
        except FlatstepError as failure:
            if mode == "eager":
                raise
            self._results[mode] = ModeResult(error=str(failure))
            if mode in self._contenders:
                self._contenders.pop(mode).close()

    def _start(self, mode: str, stack: ExitStack) -> None:
        self._session.say(f"Warming up {mode}")
        contender = stack.enter_context(Contender(self._session, mode))
        self._contenders[mode], start = contender, time.monotonic()
        if files := MODES[mode].files:
            contender.load(getattr(self._stored, files))
        steps = [contender.step(new_seed()) for _ in range(self._warmup)]
        self._results[mode].warmup_s = time.monotonic() - start
        if mode == "eager" and steps:  # all modes get the same lead-in, or their buffers and random states would part
            self._lead_in = lead_in_steps(self._stored.target.device_type, steps[-1].seconds)
        peak_bytes = max((step.peak_bytes for step in steps), default=0)
        sharers = self._stored.machines.ranks_each(self._stored.target) if self._stored.target.ranks_share_memory else 1
        self._comparison.took_turns |= len(self._results) * sharers * peak_bytes > contender.release()

    def _survey(self) -> None:
        """The FLOPs and the peak come with the flattened files. Without those, the other modes still run."""
        session, comparison, eager = self._session, self._comparison, self._contenders["eager"].team
        comparison.device = device = eager.call("setup.conditions")[0]["device"]
        try:
            ensure_baseline(session)
        except FlatstepError as refusal:
            session.say(f"The workload was not flattened, so there is no MFU. {refusal}")
            self._results |= {m: ModeResult(error=str(refusal)) for m in self._modes if MODES[m].files}
            return
        if self._stored.target.one_card:
            return
        manifest = session.manifest(self._stored.optimized)
        peak = mfu.choose_peak(manifest, device, self._stored.settings.peak_tflops)
        peak = peak or mfu.Peak(session.measured_peak_tflops(eager, manifest.compute_dtype), "measured")
        self._flops, (comparison.peak_tflops, comparison.peak_source) = manifest.flops_per_rank, peak

    def _time(self) -> None:
        take_turns = self._comparison.took_turns
        for number in range(self._steps):
            seed = new_seed()
            for mode in random.sample(list(self._contenders), len(self._contenders)):
                with self._unless_it_fails(mode):
                    contender = self._contenders[mode]
                    if self._warmup and (take_turns or not number):  # its allocator has been emptied
                        contender.step(new_seed())
                    self._calls[mode].append(contender.step(seed, self._lead_in))
                    if take_turns:
                        contender.release()
        self._comparison.tokens_per_step = self._contenders["eager"].call("tokens")[0]

    def _summarize(self, mode: str, profiles: Path | None) -> None:
        contender, calls, eager = self._contenders[mode], self._calls[mode], self._calls["eager"]
        step_s = median(call.seconds for call in calls)
        overall = self._figures(step_s, max(call.peak_bytes for call in calls))
        result = self._results[mode] = self._results[mode].model_copy(update=overall.model_dump())
        result.steps = [self._figures(call.seconds, call.peak_bytes) for call in calls]
        gain = decision.speedup(
            [decision.Pair(a.seconds, b.seconds) for a, b in zip(eager, calls, strict=True)], CONFIDENCE
        )
        result.speedup, result.interval = gain.value, (gain.low, gain.high) if gain.low else None
        outputs = {name for name in eager[0].digests[0] if name == LOSS or is_gradient(name)}
        wrong = {name for a, b in zip(eager, calls, strict=True) for name in differing(a.digests, b.digests)}
        result.bitwise, result.equal_outputs, result.outputs = not wrong, len(outputs - wrong), len(outputs)
        if mode.startswith("compile"):
            result.graph_breaks = contender.call("graph_breaks")[0]
        if profiles:
            try:
                self._profile(mode, step_s, profiles)
            except TeamFailure as failure:
                result.profile = f"It could not be profiled. {failure}"

    def _profile(self, mode: str, step_s: float, folder: Path) -> None:
        contender, result = self._contenders[mode], self._results[mode]
        folder.mkdir(parents=True, exist_ok=True)
        profiles = contender.call("profile", steps=max(1, min(10, int(0.1 / step_s))))
        result.profile, result.floor_share = profiles[0]["text"], profiles[0]["floor_share"]
        for rank, profile in enumerate(profiles):
            result.traces.append(str(folder / f"{self._stored.name}_{mode}_rank{rank}.json"))
            Path(result.traces[-1]).write_text(profile["trace"], "utf-8")
        contender.release()

    def _figures(self, seconds: float, peak_bytes: int) -> Figures:
        tokens, peak_tflops = self._comparison.tokens_per_step, self._comparison.peak_tflops
        figures = Figures(step_time_ms=seconds * 1e3, peak_memory_bytes=peak_bytes)
        figures.tokens_per_second = tokens / seconds if tokens else None
        if self._flops and peak_tflops:
            figures.tflops = mfu.tflops(self._flops, seconds)
            figures.mfu = mfu.mfu_percent(self._flops, seconds, peak_tflops)
        return figures
