"""A workload with workers at hand, on hardware that has been checked. Nothing is stored."""

import os
import secrets
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from flatstep.errors import FlatstepError
from flatstep.files.machines import read_secret
from flatstep.files.model_names import HF, RECORDED, locate_model
from flatstep.files.recording import Recording
from flatstep.files.stored import StoredWorkload
from flatten.control.shipping import model_by_machine
from flatten.store.redaction import redact
from flatten.workers.closing import Closing
from flatten.workers.hardware import require_hardware
from flatten.workers.pool import Pool, Sandbox
from flatten.workers.team import Team, TeamFailure
from flatten.workers.torchrun import nccl_log

Say = Callable[[str], None]

PRELOADS = ("torch._dynamo", "flatten.jobs.halves_tracer", "flatten.jobs.sampler")
HF_PRELOADS = ("transformers.modeling_utils", "transformers.models.auto.modeling_auto", "flatstep.workloads.models.hf")

_SAMPLER = "flatten.jobs.sampler:Sampler"  # flattening's job, which loads only the files that it has just printed
_SAFE_BEFORE_A_FORK = ("transformers", "peft", "timm", "torchvision", "lightning", "pytorch_lightning")
_STARTS = 3
_START_TIMEOUT_S = 1800.0  # building a workload may read a large checkpoint


def ignore(_text: str) -> None:
    """The `Say` of a caller that does not listen."""


def new_seed() -> int:
    """Drawn from the system, so that no candidate can have been written for it."""
    return secrets.randbits(48)


def new_pool(stored: StoredWorkload, preloads: tuple[str, ...], say: Say) -> Pool:
    """Its workers import `preloads` before they fork."""
    preloads += PRELOADS + _libraries(stored)
    return Pool(stored.target, stored.settings.threads, preloads, stored.machines, say)


def _libraries(stored: StoredWorkload) -> tuple[str, ...]:
    """Of the model. Importing them takes seconds, which each team would pay again."""
    if not (model := stored.settings.model).startswith(RECORDED):
        return HF_PRELOADS if model.startswith(HF) else ()
    safe = _SAFE_BEFORE_A_FORK if stored.target.device_type == "cpu" else ("transformers",)  # others may query CUDA
    modules = Recording.read(stored.root / model.removeprefix(RECORDED)).modules
    return tuple(name for name in modules if name.partition(".")[0] in safe and find_spec(name.partition(".")[0]))


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, TeamFailure) and error.cause in ("device", "network", "peer", "silence")


class Launcher(Closing):
    """Starts jobs on a workload's workers."""

    def __init__(
        self,
        stored: StoredWorkload,
        say: Say,
        preloads: tuple[str, ...] = (),
        *,
        pool: Pool | None = None,
        status: Say = ignore,
    ) -> None:
        """`say` gets lines worth keeping, and `status` what is going on. A `pool` that is given outlives this."""
        self.stored, self.say, self.status = stored, say, status
        if sys.platform != "linux":
            raise FlatstepError("flatstep's commands need Linux.")
        self.model = locate_model(stored.settings.model, stored.root, stored.target)
        """Its name, with the whole path of any file in it."""
        require_hardware(stored.target, stored.machines.ranks_each(stored.target))
        if stored.machines.nnodes > 1:
            read_secret()  # raises now if the secret is missing
        self._digest_key = new_seed()
        with ExitStack() as stack:
            self._open(stack)
            self.pool = pool or stack.enter_context(new_pool(stored, preloads, say))
            self._by_machine = {"model": model_by_machine(self.model, stored, self.pool)}
            self._resources: ExitStack | None = stack.pop_all()

    def close(self) -> None:
        resources, self._resources = self._resources, None
        if resources:
            resources.close()

    def close_with(self, more: ExitStack) -> None:
        assert self._resources
        self._resources.push(more)

    @property
    def is_private(self) -> bool:
        """Whether the weights and the batches are a user's own, which no prompt and no log may show."""
        return self.model.startswith(RECORDED)

    @property
    def is_closed(self) -> bool:
        return self._resources is None

    @property
    def can_overlap(self) -> bool:
        """Whether two teams may work at once, where nothing is timed. Pools of threads that share cores crawl."""
        target, threads = self.stored.target, self.stored.settings.threads
        has_cores = threads == 1 or 2 * threads * target.world_size <= len(os.sched_getaffinity(0))
        return target.device_type == "cpu" and has_cores

    def start(
        self,
        job: str,
        on_fork: Callable[[Team], None] = lambda _: None,
        blocking_launches: bool = False,
        sandbox: Sandbox | None = None,
        **arguments: Any,
    ) -> Team:
        """Fork a team and build `job`, given as `module:Class`, on each rank. Each job has a `setup`.

        A start that hangs, dies, or fails in the GPU or the network is tried again. No candidate has run by then.
        Under `--sandbox on`, every job goes into the sandbox.
        """
        sandbox = sandbox or (self.sandbox if self.stored.machines.sandbox == "on" else None)
        arguments |= {"job": job, "target": str(self.stored.target), "settings": self.stored.settings.model_dump()}
        for attempt in Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(_STARTS),
            before_sleep=self._announce_retry,
            reraise=True,
        ):
            with attempt:
                self.announce_launch()
                team = self.pool.fork(blocking_launches, sandbox)
                on_fork(team)
                team.call("start", _START_TIMEOUT_S, by_machine=self._by_machine, **arguments)
                if sandbox:
                    team.call("seal", _START_TIMEOUT_S)
        return team

    def start_rank(self, job: str, trusted: bool = False, **arguments: Any) -> Team:
        """Start a job that has a `Rank`. The digests of all teams started here can be compared.

        Such a job can load rank files, so it goes into the sandbox, if there is one, unless it is `trusted`.
        """
        sandbox = None if trusted or job == _SAMPLER else self.sandbox
        return self.start(job, sandbox=sandbox, key=self._digest_key, **arguments)

    @cached_property
    def sandbox(self) -> Sandbox | None:
        """For subclasses that have rank files."""
        return None

    def measured_peak_tflops(self, team: Team, dtype: str) -> float:
        """It does not depend on the workload, so a pool's ranks measure it once."""
        peaks = self.pool.measured_peaks
        if dtype not in peaks:
            peaks[dtype] = team.call("setup.measure_peak_tflops", dtype=dtype)[0]
        return peaks[dtype]

    def announce_launch(self) -> None:
        """If the next fork has to launch torchrun."""
        if self.pool.is_warm:
            return
        target = self.stored.target
        self.say(f"Starting torchrun with {target.world_size} rank{'s' if target.world_size > 1 else ''}")
        self.status("Starting the workers")
        if target.one_card:
            self.say("This is a test with all ranks on one card: the bits count, the times do not, and there is no MFU")
        if target.device_type == "cuda" and (log := nccl_log(os.environ)):
            self.say(f"NCCL_DEBUG writes to {log}")

    def _announce_retry(self, state: RetryCallState) -> None:
        assert state.outcome
        self.say(f"The workers did not start, so they are started again. {redact(str(state.outcome.exception()))}")

    def _open(self, stack: ExitStack) -> None:
        """For subclasses, before any worker starts."""
