"""One rank of one of the modes that `compare` times."""

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.profiler import profile

from bench.worker.profile import activities
from bench.worker.side import Side
from flatten import batches


class Mode(Side):
    def __init__(self, mode: str, **job: Any) -> None:
        self._mode = mode
        # Those who run these have no use for the deterministic settings, so they do not pay for them here.
        is_free = mode in ("eager-default", "compile", "compile-outer")
        if is_free:
            del os.environ["CUBLAS_WORKSPACE_CONFIG"]
        super().__init__(**job)
        if is_free:
            torch.use_deterministic_algorithms(False)
        if mode == "compile-outer":
            self.workload.loss = torch.compile(self.workload.loss)

    def before_sharding(self) -> None:
        if self._mode == "compile":
            for module in self.workload.named_blocks().values() or [self.workload.model]:
                module.compile()

    def graph_breaks(self) -> dict[str, int]:
        """How often each reason broke a graph."""
        breaks: dict[str, int] = {}
        for reason, count in counters["graph_break"].items():
            line = reason.strip().partition("\n")[0]
            breaks[line] = breaks.get(line, 0) + count
        return breaks

    def tokens(self) -> int | None:
        """In the last batch, over all ranks. None where a batch is not made of tokens."""
        ids = (each for each in batches.tensors(self.batch).values() if each.dim() > 1 and not each.is_floating_point())
        stated = (self.settings.seq_len or 0) * (self.settings.batch_size or 0)
        return next((each.numel() for each in ids), stated) * self.mesh.target.data_ranks or None

    def chrome_trace(self) -> str:
        """Of one step."""
        with profile(
            activities=activities(self.mesh.device.type == "cuda"), record_shapes=True, acc_events=True
        ) as log:
            self._whole_step()
        with tempfile.TemporaryDirectory() as folder:
            log.export_chrome_trace(f"{folder}/trace.json")
            return Path(folder, "trace.json").read_text("utf-8")
