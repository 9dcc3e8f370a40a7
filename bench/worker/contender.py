"""One rank of one of `compare`'s modes. A rank file runs as it does in training: behind `load_step` or `attach`."""

import os
import sys
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any

from bench.compare.modes import MODES
from bench.worker import modes
from bench.worker.memory import Meter
from bench.worker.profiling.cpu import CpuProfile
from bench.worker.profiling.gpu import GpuProfile
from bench.worker.profiling.gpu_trace import chrome_trace
from flatstep.errors import FlatstepError
from flatstep.files.target import Target
from flatstep.training.attaching.in_place import attach, counts
from flatstep.training.runtime.flat_step import FlatStep
from flatstep.training.runtime.loading import load_step
from flatstep.training.runtime.training_step import TrainingStep
from flatstep.training.runtime.trust import Trust
from flatstep.workloads.recorded import Recorded
from flatten.jobs.allocator import steady_allocator
from flatten.jobs.rank import Rank


class ContenderJob:
    """Times the steps of one rank in one mode."""

    def __init__(self, key: int, mode: str, settings: dict[str, Any], **job: Any) -> None:
        steady_allocator()
        self._on_gpu = Target.parse(job["target"]).device_type == "cuda"
        self._meter = Meter(self._on_gpu)
        if MODES[mode].files:  # a script hands over its plain model and loss, and the file stands for these two
            settings = settings | {"ac": "none", "autocast": False}
        self.setup = modes.set_up(mode, settings=settings, **job)
        self._rank = Rank(self.setup, key)
        self._file: ModuleType | None = None

    def load(self, root: str, name: str) -> None:
        """Step through the optimized files under `root` from now on. It is an error if a call runs eagerly.

        The first call is made here, and it is the only one that is checked against eager.
        """
        rank, workload = self._rank, self.setup.workload
        Trust.checks_recur, os.environ["FLATSTEP"] = False, "strict"
        if isinstance(workload, Recorded):
            attach(rank.model, root=root, name=name)
        else:
            rank.step = load_step(str(self.setup.mesh.target), rank.model, root=root, name=name, loss=workload.loss)
        rank.prepare(0)
        rank.run_model()
        if isinstance(workload, Recorded) and not counts(rank.model).flat:
            raise FlatstepError("The recorded call does not fit the rank file.")
        self._file = _rank_file_under(Path(root))
        if rank.optimizer:
            rank.optimizer.load(self._file)
        self.release()

    def timed_step(self, seed: int, lead_in: int) -> dict[str, Any]:
        """`lead_in` untimed steps on the same inputs come straight before it. The span ends when all ranks are idle."""
        rank, mesh = self._rank, self.setup.mesh
        rank.prepare(seed)
        for _ in range(lead_in):
            rank.run()
            rank.model.zero_grad()
        self._meter.reset()
        mesh.synchronize()
        start = perf_counter()
        rank.run()
        mesh.synchronize()
        seconds, peak_bytes = perf_counter() - start, max(self._meter.peak_bytes() - rank.inputs.own_bytes, 0)
        return {"seconds": seconds, "peak_bytes": peak_bytes, "digests": rank.digests()}

    def release(self) -> int:
        """Free all but the weights, and return how much of the device is free."""
        self._rank.model.zero_grad()
        if self._rank.optimizer:
            self._rank.optimizer.release()
        if release := getattr(self._file, "release", None):  # a CUDA graph keeps a whole step's memory
            release()
        self._meter.release()
        self.setup.mesh.synchronize()
        return self._meter.free_bytes()

    def profile(self, steps: int) -> dict[str, Any]:
        """With the Chrome trace of one step. No step may be timed after this."""
        self._whole_step()
        found = GpuProfile(self._whole_step, steps) if self._on_gpu else CpuProfile(self._whole_step, steps, self._file)
        trace = chrome_trace(self._whole_step, on_gpu=self._on_gpu, record_shapes=True)
        if isinstance(found, GpuProfile) and self._file:
            # A CUDA graph's replay runs no line of the file, so from here on the file steps without its graph.
            if isinstance(loaded := self._rank.step, TrainingStep) and (
                uncaptured := getattr(self._file, "uncaptured_step", None)
            ):
                self.release()
                self._rank.step = FlatStep(
                    uncaptured, loaded.manifest, self._rank.model, self.setup.mesh.groups, self._rank.own_code
                )
            found.add_lines(Path(str(self._file.__file__)))
        return {"text": found.text(), "floor_share": found.floor_share, "trace": trace}

    def graph_breaks(self) -> dict[str, int]:
        return modes.graph_breaks()

    def tokens(self) -> int | None:
        return self.setup.tokens_in(self._rank.batch)

    def _whole_step(self) -> None:
        self._rank.model.zero_grad()
        self._rank.run()
        self.setup.mesh.synchronize()


def _rank_file_under(root: Path) -> ModuleType:
    """The module that `load_step` or `attach` has loaded from there."""
    prefix, modules = f"{root.resolve()}/", list(sys.modules.values())
    return next(each for each in modules if str(getattr(each, "__dict__", {}).get("__file__")).startswith(prefix))
