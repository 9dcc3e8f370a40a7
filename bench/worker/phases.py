"""One rank of a sweep's point: a training step with AdamW, timed phase by phase."""

from itertools import pairwise
from time import perf_counter
from typing import Any

import torch

from bench.worker.modes import Mode
from flatten.eager import batches
from flatten.eager.flop_counting import FlopCounter
from flatten.jobs.inputs import draw_batch


class Phases(Mode):
    def __init__(self, max_memory: int | None, **job: Any) -> None:
        if max_memory and not job["target"].startswith("cpu"):
            torch.cuda.set_per_process_memory_fraction(min(max_memory / torch.cuda.mem_get_info()[1], 1.0))
        super().__init__(**job)
        del self.inputs  # the optimizer changes the weights here, so their copy would only add to the peak
        self._meter.release()
        # One group for each mesh, since a foreach kernel takes tensors of one only.
        groups: dict[object, list[torch.Tensor]] = {}
        for param in self.workload.model.parameters():
            groups.setdefault(getattr(param, "device_mesh", None), []).append(param)
        self._optimizer = torch.optim.AdamW([{"params": params} for params in groups.values()], lr=1e-5)

    def train(self, seed: int) -> dict[str, float]:
        self.batch = draw_batch(self.workload, self.mesh, seed)
        self._meter.reset()
        times = [self._now()]
        loss = self.workload.loss(self.workload.model, self.batch)
        times.append(self._now())
        loss.backward()
        times.append(self._now())
        self._optimizer.step()
        self._optimizer.zero_grad()
        times.append(self._now())
        spans = zip(("forward", "backward", "optimizer"), pairwise(times), strict=True)
        return {phase: end - start for phase, (start, end) in spans} | {"peak_bytes": self._meter.peak_bytes()}

    def facts(self) -> dict[str, Any]:
        """After the timed steps. One more has its ops counted."""
        with torch.compiler.set_stance("force_eager"), FlopCounter() as counter:
            loss = self.workload.loss(self.workload.model, self.batch)
            loss.backward()
        self._optimizer.zero_grad()
        dtype = max(counter.by_dtype, key=counter.by_dtype.__getitem__, default=loss.dtype)
        rows = next((len(each) for each in batches.tensors(self.batch).values() if each.dim()), 1)
        return {
            "flops": self.workload.flops / self.mesh.target.tp if self.workload.flops else counter.by_dtype.total(),
            "dtype": str(dtype).removeprefix("torch."),
            "count": self.tokens() or rows * self.mesh.target.data_ranks,
            "unit": "tokens" if self.tokens() else "samples",
            "device": self.conditions()["device"],
        }

    def _now(self) -> float:
        self.mesh.synchronize()
        return perf_counter()
