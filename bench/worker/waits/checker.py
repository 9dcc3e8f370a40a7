"""The part of a side that steps a rank file with its waits watched. The process serves for nothing else."""

import os

import torch

from bench.faults import FAULT_STATUS
from bench.worker.waits.ledger import MissingWait
from bench.worker.waits.watch import WaitWatch
from flatstep.training.runtime.flat_step import FlatStep
from flatten.jobs.rank import Rank


class WaitChecker:
    """Ends the process at the first missing wait, with `FAULT_STATUS` and the finding as its last output.

    The other ranks may be inside a collective by then, and would never answer.
    """

    def __init__(self, rank: Rank, device: torch.device) -> None:
        self._rank, self._device = rank, device

    def start(self) -> None:
        """Call this once the file is loaded."""
        rank, step = self._rank, self._rank.step
        assert rank.module and isinstance(step, FlatStep)
        torch.compiler.set_stance("force_eager")  # or dynamo would trace the watch
        watch = WaitWatch(rank.file, self._device, on_gpu=self._device.type == "cuda")
        entries = ["forward", "backward"] if rank.halves else []
        entries += ["update"] if rank.optimizer else []
        for name in entries:
            setattr(rank.module, name, watch.watched(getattr(rank.module, name)))
        rank.step = step.running(watch.watched(rank.halves or rank.module.step))

    def run(self) -> None:
        """One step on the prepared inputs."""
        try:
            self._rank.run()
        except MissingWait as finding:
            os.write(2, f"\n\n\n\n\n{finding}\n".encode())  # the controller gets the last five lines
            os._exit(FAULT_STATUS)
