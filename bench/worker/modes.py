"""One rank of one of the modes that `compare` times."""

import os
from typing import Any

import torch
from torch._dynamo.utils import counters

from bench.compare.modes import MODES
from bench.worker.profiling.gpu_trace import chrome_trace
from bench.worker.side import SideJob
from flatten.eager import batches


class Mode(SideJob):
    def __init__(self, mode: str, **job: Any) -> None:
        self._way = MODES[mode]
        if not self._way.deterministic:
            del os.environ["CUBLAS_WORKSPACE_CONFIG"]
        super().__init__(**job)
        torch.use_deterministic_algorithms(self._way.deterministic)
        if self._way.compiles_step:
            self.workload.loss = torch.compile(self.workload.loss, mode=self._way.compile_mode)

    def before_sharding(self) -> None:
        # fully_shard's hooks end a graph at each block, so there the blocks are compiled apart from the rest.
        if self._way.compiles_blocks and (self.mesh.dense or not self._way.compiles_step):
            for module in self.workload.named_blocks().values() or [self.workload.model]:
                module.compile(mode=self._way.compile_mode)

    def run(self) -> Any:
        if self._way.compile_mode:
            torch.compiler.cudagraph_mark_step_begin()
        super().run()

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
        return chrome_trace(self._whole_step, on_gpu=self.mesh.device.type == "cuda", record_shapes=True)
