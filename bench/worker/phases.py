"""One rank of a sweep's point: a training step with AdamW, timed phase by phase."""

from itertools import pairwise
from time import perf_counter
from typing import Any

import torch

from bench.worker import modes
from bench.worker.memory import Meter
from flatstep.files.target import Target
from flatstep.workloads import batches
from flatstep.workloads.step import eager_step
from flatten.jobs.allocator import steady_allocator
from flatten.jobs.inputs import draw_batch
from flatten.jobs.rank import give_weights
from flatten.tracing.flop_counting import FlopCounter, compute_dtype


class Phases:
    """Trains on one rank, and times forward, backward and the optimizer apart."""

    def __init__(self, mode: str, max_memory: int | None, **job: Any) -> None:
        on_gpu = Target.parse(job["target"]).device_type == "cuda"
        if max_memory and on_gpu:
            torch.cuda.set_per_process_memory_fraction(min(max_memory / torch.cuda.mem_get_info()[1], 1.0))
        steady_allocator()
        self._meter = Meter(on_gpu)
        self.setup = modes.set_up(mode, **job)
        give_weights(self.setup)
        self._meter.release()
        self._workload, self._mesh = self.setup.workload, self.setup.mesh
        # One group for each mesh, since a foreach kernel takes tensors of one only.
        groups: dict[object, list[torch.Tensor]] = {}
        for param in self._workload.model.parameters():
            groups.setdefault(getattr(param, "device_mesh", None), []).append(param)
        self._optimizer = torch.optim.AdamW([{"params": params} for params in groups.values()], lr=1e-5)

    def train(self, seed: int) -> dict[str, float]:
        def backward(loss: torch.Tensor) -> None:
            times.append(self._now())
            loss.backward()
            times.append(self._now())

        self._batch = draw_batch(self._workload, self._mesh, seed)
        self._meter.reset()
        times = [self._now()]
        eager_step(self._workload.model, self._workload.loss, self._batch, backward=backward)
        self._optimizer.step()
        self._optimizer.zero_grad()
        times.append(self._now())
        spans = zip(("forward", "backward", "optimizer"), pairwise(times), strict=True)
        return {phase: end - start for phase, (start, end) in spans} | {"peak_bytes": self._meter.peak_bytes()}

    def facts(self) -> dict[str, Any]:
        """After the timed steps. One more has its ops counted."""
        with torch.compiler.set_stance("force_eager"), FlopCounter() as counter:
            loss = eager_step(self._workload.model, self._workload.loss, self._batch)
        self._optimizer.zero_grad()
        dtype = compute_dtype(counter.by_dtype, default=loss.dtype)
        rows = next((len(each) for each in batches.tensors(self._batch).values() if each.dim()), 1)
        tokens = self.setup.tokens_in(self._batch)
        return {
            "flops": self._workload.flops / self._mesh.target.tp if self._workload.flops else counter.by_dtype.total(),
            "dtype": str(dtype).removeprefix("torch."),
            "count": tokens or rows * self._mesh.target.data_ranks,
            "unit": "tokens" if tokens else "samples",
            "device": self.setup.conditions()["device"],
        }

    def _now(self) -> float:
        self._mesh.synchronize()
        return perf_counter()
