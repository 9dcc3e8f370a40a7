"""Measure points, each in fresh processes of a pool that stays warm."""

import signal
from contextlib import ExitStack
from statistics import median
from typing import Any

from bench import mfu
from bench.result import mebibytes
from bench.sweep.results import Method, Point
from flatstep.files.room import free_host_bytes
from flatstep.files.stored import StoredWorkload
from flatten.control.launcher import Launcher, Say, new_pool, new_seed
from flatten.store.redaction import redact
from flatten.workers.pool import Pool
from flatten.workers.team import TeamFailure

_PHASES = ("forward", "backward", "optimizer")


class Measurer(ExitStack):
    """Measures a sweep's points, with one pool of workers for each number of threads."""

    def __init__(self, method: Method, timeout_s: float, say: Say) -> None:
        super().__init__()
        self._method, self._timeout_s, self._say = method, timeout_s, say
        self._pools: dict[int, Pool] = {}

    def measure(self, stored: StoredWorkload) -> Point:
        threads, settings = stored.settings.threads, stored.settings.model_dump(mode="json")
        if threads not in self._pools:
            self._pools[threads] = self.enter_context(new_pool(stored, ("bench.worker.phases",), self._say))
        try:
            with Launcher(stored, self._say, pool=self._pools[threads]) as launcher:
                fields = self._figures(launcher)
        except TeamFailure as failure:
            # The kernel sends SIGKILL when the machine is full.
            is_full = failure.cause == "memory" or failure.status == -signal.SIGKILL
            fields = {"status": "oom" if is_full else "error", "reason": redact(str(failure))}
        return Point(settings=settings, method=self._method, **fields)

    def _figures(self, launcher: Launcher) -> dict[str, Any]:
        method, stored = self._method, launcher.stored
        job: dict[str, Any] = {
            # A sweep that is resumed must go on measuring the same thing, and its `compile` is of each block.
            "mode": "compile-blocks" if method.mode == "compile" else method.mode,
            "max_memory": method.max_memory,
            "on_fork": lambda team: team.cap_memory(self._cap_bytes(stored)),
        }
        with launcher.start("bench.worker.phases:Phases", **job) as team:
            steps = []
            for _ in range(method.warmup + method.steps):
                steps.append(team.call("train", self._timeout_s, seed=new_seed()))
                peak_bytes = max(rank["peak_bytes"] for step in steps for rank in step)
                if method.max_memory and peak_bytes > method.max_memory:
                    reason = f"A rank took {mebibytes(peak_bytes)}, and --max-memory is {mebibytes(method.max_memory)}."
                    return {"status": "oom", "reason": reason, "peak_memory_bytes": peak_bytes}
            team.cap_memory(None)
            facts = team.call("facts", self._timeout_s)[0]
            peak_tflops = stored.settings.peak_tflops or mfu.published_peak_tflops(facts["device"], facts["dtype"])
            peak_tflops = peak_tflops or launcher.measured_peak_tflops(team, facts["dtype"])
        seconds = [[max(rank[phase] for rank in step) for phase in _PHASES] for step in steps[method.warmup :]]
        step_s = median(map(sum, seconds))
        return {f"{phase}_ms": median(step[n] for step in seconds) * 1e3 for n, phase in enumerate(_PHASES)} | {
            "status": "ok",
            "step_time_ms": step_s * 1e3,
            "throughput": facts["count"] / step_s,
            "unit": facts["unit"],
            "mfu": None if stored.target.one_card else mfu.mfu_percent(facts["flops"], step_s, peak_tflops),
            "peak_memory_bytes": peak_bytes,
            "device": facts["device"],
        }

    def _cap_bytes(self, stored: StoredWorkload) -> int:
        """On the host. On a GPU, --max-memory is the allocator's to enforce."""
        share = int(0.8 * free_host_bytes()) // stored.machines.ranks_each(stored.target)
        return min(share, self._method.max_memory or share) if stored.target.device_type == "cpu" else share
