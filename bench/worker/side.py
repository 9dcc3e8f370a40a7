"""One rank of one side of a comparison."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from bench.worker.aims import find_aims
from bench.worker.conduct import Conduct
from bench.worker.difference import describe_difference
from bench.worker.fingerprint import fingerprint
from bench.worker.memory import Meter
from bench.worker.profiling.breakdown import Breakdown
from bench.worker.profiling.cpu import CpuProfile
from bench.worker.profiling.gpu import GpuProfile
from bench.worker.profiling.line_times import time_lines
from bench.worker.safety.inspector import Inspector
from bench.worker.snippet import run_snippet
from bench.worker.values import Place, watching
from bench.worker.waits.checker import WaitChecker
from flatstep.files.target import Target
from flatstep.training.runtime.flat_step import FlatStep
from flatstep.training.runtime.rewind import Snapshot
from flatstep.workloads import batches, sharding
from flatstep.workloads.conditions import fill_empty_tensors
from flatstep.workloads.recorded import Recorded
from flatten.ir.stresses import Aim, Part
from flatten.jobs.allocator import avoid_page_faults, steady_allocator
from flatten.jobs.inputs import draw_batch
from flatten.jobs.rank import Rank
from flatten.jobs.setup import Setup

_SAMPLED_BATCHES = 8


class SideJob:
    """Times and checks the steps of one rank, which runs eagerly or through a rank file."""

    def __init__(self, key: int, skipped: Sequence[str] = (), is_measured: bool = False, **job: Any) -> None:
        if skipped and not is_measured:
            avoid_page_faults()
        else:
            steady_allocator()
        self._meter = Meter(on_gpu=Target.parse(job["target"]).device_type == "cuda")
        self.setup = Setup(**job)
        self.rank = Rank(self.setup, key, skipped)
        self._conduct = Conduct(self.setup.mesh.device, self.setup.settings.threads)
        self.inspector = Inspector(self.rank, self.setup.mesh.device, self._line_by_line)
        self.waits = WaitChecker(self.rank, self.setup.mesh.device)
        self._complaint: str | None = None
        self._kept: dict[str, tuple[torch.Tensor, str]] = {}

    def prepare(self, seed: int, stress: str, aims: Sequence[Any] = (), **form: Any) -> None:
        if stress == "moved" and self.setup.mesh.device.type == "cuda":
            self.release()  # or the old weights, the new ones and a graph's memory would all count towards the peak
        self.rank.prepare(seed, stress, aims=[Aim(*aim) for aim in aims], **form)

    def find_aims(self) -> dict[str, list[Aim]]:
        """What each stress can change in this workload. It runs one step."""
        workload, mesh = self.setup.workload, self.setup.mesh
        more = [batches.tensors(draw_batch(workload, mesh, seed)) for seed in range(_SAMPLED_BATCHES)]
        self.rank.prepare(0, part="model")
        weights = {name: sharding.local(param) for name, param in self.rank.params.items()}
        return find_aims(self._whole_step, weights, batches.tensors(self.rank.batch), more)

    def fingerprint(self) -> str:
        return fingerprint(self.setup, self.rank)

    def last_loss(self) -> float:
        return float(sharding.local(self.rank.loss))

    def timed_run(self, warming_up: bool = False) -> dict[str, float]:
        """The span ends when every rank's device is idle, so no work can be left for later."""
        self._meter.reset()
        self.setup.mesh.synchronize()
        with self._warming_up() if warming_up else nullcontext():
            cpu_start, start = process_time(), perf_counter()
            self.rank.run()
            self._complaint = self._conduct.left_running()
        self.setup.mesh.synchronize()
        return {"seconds": perf_counter() - start, "cpu_seconds": process_time() - cpu_start}

    def run_again(self) -> float:
        """The seconds of another step on the last draw."""
        self.rank.model.zero_grad()
        return self.timed_run()["seconds"]

    def check(self) -> dict[str, Any]:
        report: dict[str, Any] = {
            "peak_bytes": max(self._meter.peak_bytes() - self.rank.inputs.own_bytes, 0),
            "complaint": None,
        }
        rank = self.rank
        if rank.module and (complaint := self._complaint or self._conduct.complaint(rank.outputs(), rank.state())):
            return report | {"complaint": complaint, "digests": {}}
        return report | {"digests": self.rank.digests()}

    def keep_outputs(self) -> None:
        self._kept = {name: (tensor, self.rank.digest(tensor)) for name, tensor in self.rank.outputs().items()}

    def overwritten_outputs(self) -> list[str]:
        """Which of the kept outputs later calls have changed."""
        kept, self._kept = self._kept, {}
        return [name for name, (tensor, digest) in kept.items() if self.rank.digest(tensor) != digest]

    def disturbed_digests(self, seed: int, part: Part) -> dict[str, str]:
        """Of the step on this draw, with other calls of the file's halves in its midst."""
        rank, device = self.rank, self.setup.mesh.device
        assert rank.halves and isinstance(rank.step, FlatStep)
        other, written = draw_batch(self.setup.workload, self.setup.mesh, seed + 1), rank.step.manifest.written
        rank.prepare(seed, part=part)
        rank.halves.other_call = other, lambda: Snapshot(rank.model, rank.batch, written, device).rewind
        rank.run()
        rank.halves.other_call = None
        return rank.digests()

    def release(self) -> int:
        """Free all but the weights, and return how much of the device is free."""
        self.rank.model.zero_grad()
        if self.rank.optimizer:
            self.rank.optimizer.release()
        if release := getattr(self.rank.module, "release", None):  # a CUDA graph keeps a whole step's memory
            release()
        self._meter.release()
        self.setup.mesh.synchronize()
        return self._meter.free_bytes()

    def dump(self, folder: str, names: list[str], rank: int) -> None:
        results = self.rank.results()  # on every rank, since under tp this can be a collective
        if rank == dist.get_rank():
            chosen = {name: results[name].cpu().contiguous().clone() for name in names}
            save_file(chosen, Path(folder, "results.safetensors"))

    def compare(self, folder: str, rank: int) -> dict[str, str]:
        """How the results that the other side dumped differ from this side's."""
        results = self.rank.results()
        if rank != dist.get_rank():
            return {}
        theirs = load_file(Path(folder, "results.safetensors"))
        is_private = isinstance(self.setup.workload, Recorded)
        return {name: describe_difference(results[name].cpu(), found, is_private) for name, found in theirs.items()}

    def named_values(self) -> list[tuple[Place, str, str, str]]:
        """Run the step, and list each tensor that the rank file names, with its layout and digest."""
        values = []

        def see(place: Place, name: str, tensor: torch.Tensor) -> None:
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
                torch.ops._c10d_functional.wait_tensor(tensor)  # or a collective may still be writing it
                if tensor.is_cuda:
                    torch.cuda.synchronize()  # or another stream
                values.append((place, name, f"{tensor.dtype}{tensor.shape}", self.rank.digest(tensor)))

        fill_empty_tensors(True)  # or the two sides would differ in every tensor that is not yet written
        with self._line_by_line(), watching(self.rank.file, see):
            self.rank.run()
        fill_empty_tensors(False)
        return values

    def run_snippet(self, **arguments: Any) -> dict[str, str]:
        return run_snippet(self.rank, **arguments)

    def profile(self, steps: int, peak_tflops: float, is_costly: bool) -> dict[str, Any]:
        """A costly step is made as seldom as possible."""
        if not is_costly:
            self._whole_step()
        found: CpuProfile | GpuProfile
        if self.setup.mesh.device.type == "cuda":
            found = GpuProfile(self._whole_step, steps)
            with self._line_by_line():
                found.add_lines(self.rank.file)
                found.diagnose()
        else:
            found = CpuProfile(self._whole_step, steps, self.rank.module, is_costly)
            found.diagnose(peak_tflops)
        return {"text": found.text(), "line_seconds": found.line_seconds}

    def time_parts(self) -> str:
        """Where the time of one more step goes, in short."""
        if self.setup.mesh.device.type == "cuda":
            return GpuProfile(self._whole_step, 1).text()
        return "\n".join(Breakdown(time_lines(self._whole_step, self.rank.file), str(self.rank.file), 1).lines())

    @contextmanager
    def _warming_up(self) -> Iterator[None]:
        """An older kit starts on its own matmul only later. The checks of the warm-up must meet it."""
        libraries = [x for x in vars(self.rank.module or object).values() if hasattr(type(x), "set_patience")]
        counts = [library.set_patience(0) for library in libraries]
        with self._conduct.counting_collectives():
            yield
        for library, count in reversed(list(zip(libraries, counts, strict=True))):
            library.set_patience(count)

    @contextmanager
    def _line_by_line(self) -> Iterator[None]:
        """A CUDA graph's replay runs no line of the file, so within this the file steps without its graph."""
        step, uncaptured = self.rank.step, getattr(self.rank.module, "uncaptured_step", None)
        if uncaptured and isinstance(step, FlatStep):
            self.release()
            self.rank.step = step.running(uncaptured)
        yield
        self.rank.step = step

    def _whole_step(self) -> None:
        self.rank.model.zero_grad()
        self.rank.run()
        self.setup.mesh.synchronize()
