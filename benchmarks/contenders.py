"""One way of training a workload, in a fresh process of its own, which makes a step whenever it is asked to.

So each has the heap, the threads and the allocator's settings that its script would have, and none meets another's.
"""

import os
import pkgutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from hashlib import sha256
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar
from unittest import mock

import torch
from torch._dynamo.utils import counters

import flatstep
from flatstep.training.attaching.forecast import Outlook
from flatstep.training.attaching.forwarding import ATTACHMENT
from flatstep.training.runtime.ledger import Counts
from flatstep.training.witnessing.witness import Witness

Way = Literal["eager", "compile", "flatstep"]
Answer = TypeVar("Answer")


class Step(NamedTuple):
    """What one whole step took."""

    seconds: float
    has_compiled: bool
    """Whether torch.compile made a new graph in it."""
    guard_seconds: float
    """What the model's Python took on placeholders."""


class Training:
    """A fine-tuning script's loop, with clipping and AdamW."""

    def __init__(self, workload: str, way: Way, threads: int, root: Path) -> None:
        """`workload` is given as `module:function`."""
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        self._model, self._batch, *own_loss = pkgutil.resolve_name(workload)()
        self._loss = own_loss[0] if own_loss else lambda **batch: self._model(**batch)["loss"]
        self._model.train()
        self._params = [param for param in self._model.parameters() if param.requires_grad]
        self._optimizer = torch.optim.AdamW(self._params, lr=2e-5)
        self._guard_s = 0.0
        if way == "flatstep":
            flatstep.attach(self._model, self._optimizer, root=root)
            self._time_the_guard()
        elif way == "compile":
            self._model.compile()

    def step(self, batch_number: int) -> Step:
        batch, graphs = self._batch(batch_number), counters["stats"]["unique_graphs"]
        start = time.perf_counter()
        self._loss(**batch).backward()
        torch.nn.utils.clip_grad_norm_(self._params, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return Step(time.perf_counter() - start, counters["stats"]["unique_graphs"] > graphs, self._guard_s)

    def _time_the_guard(self) -> None:
        def run(*arguments: Any, untimed: Any = Witness.run) -> Any:
            start = time.perf_counter()
            value = untimed(*arguments)
            self._guard_s = time.perf_counter() - start
            return value

        mock.patch.object(Witness, "run", run).start()

    def checksum(self) -> str:
        """Of the bytes of all parameters and buffers."""
        checksum = sha256()
        for tensor in self._model.state_dict().values():
            checksum.update(tensor.flatten().view(torch.uint8).numpy())
        return checksum.hexdigest()

    def forecast(self) -> str:
        """What a script would say at its end, after it has recorded."""
        outlook: Outlook = vars(self._model)[ATTACHMENT].outlook
        return outlook.forecast(flatstep.counts(self._model).eager)

    def counts(self) -> tuple[Counts, Counts]:
        """The paths that the model's calls and the optimizer's steps have taken."""
        return flatstep.counts(self._model), flatstep.counts(self._optimizer)


class Contender(ProcessPoolExecutor):
    """The handle on a process that holds one `Training`."""

    def __init__(self, workload: str, way: Way, threads: int, root: Path) -> None:
        """It returns at once, so that several can load their models at the same time."""
        super().__init__(1, get_context("spawn"))
        self.started = self.submit(_start, workload, way, threads, root)

    def call(self, method: Callable[..., Answer], *arguments: Any) -> Answer:
        """Run a method of `Training` there, and wait for it."""
        self.started.result()
        return self.submit(_call, method, *arguments).result()


_training: Training
"""In a contender's process."""


def _start(workload: str, way: Way, threads: int, root: Path) -> None:
    global _training
    os.dup2(2, 1)  # stdout is kept for the table
    _training = Training(workload, way, threads, root)


def _call(method: Callable[..., Answer], *arguments: Any) -> Answer:
    return method(_training, *arguments)
