"""Set a workload up in one of the modes that `compare` and `sweep` time."""

import os
from collections import Counter
from typing import Any

import torch
from torch._dynamo.utils import counters

from bench.compare.modes import MODES
from flatstep.workloads.recorded import Recorded
from flatstep.workloads.step import Loss
from flatten.jobs.setup import Setup


def set_up(name: str, **job: Any) -> Setup:
    """The model is not yet sharded, and is compiled at its first call."""
    mode = MODES[name]
    if not mode.deterministic:
        del os.environ["CUBLAS_WORKSPACE_CONFIG"]
    setup = Setup(**job)
    workload = setup.workload
    torch.use_deterministic_algorithms(mode.deterministic)
    # fully_shard's hooks end a graph at each block, so there the blocks are compiled apart from the rest.
    if mode.compiles_blocks and (setup.mesh.dense or not mode.compiles_step):
        for module in workload.named_blocks().values() or [workload.model]:
            module.compile(mode=mode.compile_mode)
    if mode.compiles_step and isinstance(workload, Recorded):  # as its script would
        workload.model.compile(mode=mode.compile_mode)
    elif mode.compiles_step:
        workload.loss = torch.compile(workload.loss, mode=mode.compile_mode)
    if mode.compile_mode and isinstance(workload, Recorded):
        workload.model.register_forward_pre_hook(
            torch.compiler.disable(lambda *_: torch.compiler.cudagraph_mark_step_begin())
        )
    elif mode.compile_mode:
        workload.loss = _marking_steps(workload.loss)
    return setup


def graph_breaks() -> dict[str, int]:
    """How often each reason has broken a graph of torch.compile."""
    breaks = Counter[str]()
    for reason, count in counters["graph_break"].items():
        breaks[reason.strip().partition("\n")[0]] += count
    return breaks


def _marking_steps(loss_of: Loss) -> Loss:
    """torch.compile's CUDA graphs must be told that the last step's outputs may be overwritten."""

    def marked(model: Any, batch: Any) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return loss_of(model, batch)

    return marked
