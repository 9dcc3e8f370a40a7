"""The controller's handle on one side of a comparison: eager, or a folder of rank files."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from bench.result import Profile
from flatstep.errors import FlatstepError
from flatstep.files.rank_files import rank_file_name
from flatstep.files.results import Digests
from flatstep.files.size import Point
from flatstep.files.sizes import Mask, point_text
from flatten.control.launcher import Launcher
from flatten.ir.stresses import Aim, Part, describe
from flatten.workers.closing import Closing

SIDE_MODULE = "bench.worker.side"
"""Of the job that runs on the ranks."""


class Draw(NamedTuple):
    """All that decides one call's weights, batch and loss scale. See `flatten.jobs.inputs`."""

    seed: int
    stress: str = "ordinary"
    aims: tuple[Aim, ...] = ()
    sizes: Point | None = None
    """None is the typical size."""
    mask: Mask | None = None
    """As the manifest's, for a call that takes the second variant."""
    part: Part = "both"
    may_skip: bool = True
    """Whether a file may leave rows out of its forward half, if it can."""

    def describe(self) -> str:
        """For feedback. It is empty for an ordinary call."""
        size = f"The call has {point_text(self.sizes)}." if self.sizes else ""
        variant = "It takes the second variant." if self.mask else ""
        return " ".join(filter(None, (size, variant, describe(self.stress, self.aims))))


@dataclass(frozen=True)
class Allowance:
    """The time and memory that a side may take. None is no limit."""

    call_s: float | None = None
    setup_s: float | None = None
    resident_bytes: int | None = None
    """How far a rank's resident memory may grow before the rank is killed."""


@dataclass
class Call:
    """What one step of a side took and gave."""

    seconds: float
    """On the slowest rank."""
    controller_seconds: float
    cpu_seconds: float
    peak_bytes: int
    digests: Digests
    complaint: str | None


class Side(Closing):
    """One side of a comparison: fresh workers that step eagerly or through rank files."""

    def __init__(self, launcher: Launcher, allowance: Allowance, **arguments: Any) -> None:
        """Start fresh processes with the workload built. They step eagerly until `load`."""
        self._name, self.allowance = launcher.stored.name, allowance
        self.team = launcher.start_rank(f"{SIDE_MODULE}:SideJob", **arguments)
        self.pool, self.is_short = launcher.pool, bool(arguments.get("skipped"))
        self.folder: Path | None = None
        self.calls = 0
        self.draw: Draw | None = None
        """Of the last call, whose results the ranks still hold."""
        self.unfinished: Draw | None = None
        """Of the call that failed."""
        if allowance.resident_bytes:
            self.team.cap_memory(allowance.resident_bytes)

    def close(self) -> None:
        self.team.close()

    def load(self, folder: Path) -> None:
        load_together({self: folder})

    def call(self, draw: Draw, *, warming_up: bool = False) -> Call:
        """One step, timed and digested. Only the step itself is inside the timed span."""
        return call_together([self], draw, warming_up=warming_up)[0]

    def _start_run(self, warming_up: bool) -> None:
        self._run_start = time.perf_counter()
        self.team.send("timed_run", warming_up=warming_up)

    def _end_run(self, draw: Draw, warming_up: bool) -> None:
        # A first call may build kernels, and stresses make denormals, which some CPUs crawl through.
        is_slow = self.calls == 0 or draw.stress not in ("ordinary", "moved") or bool(warming_up and draw.sizes)
        self._times = self.team.receive(self.allowance.setup_s if is_slow else self.allowance.call_s)
        self._controller_seconds = time.perf_counter() - self._run_start

    def _end_call(self, draw: Draw) -> Call:
        reports = self.team.receive(self.allowance.setup_s)
        self.draw, self.unfinished = draw, None
        self.calls += 1
        complaints = [f"On rank {rank}, {each['complaint']}." for rank, each in enumerate(reports) if each["complaint"]]
        return Call(
            seconds=max(each["seconds"] for each in self._times),
            controller_seconds=self._controller_seconds,
            cpu_seconds=max(each["cpu_seconds"] for each in self._times),
            peak_bytes=max(each["peak_bytes"] for each in reports),
            digests=[each["digests"] for each in reports],
            complaint=complaints[0] if complaints else None,
        )

    def profile(self, step_s: float, peak_tflops: float, is_costly: bool = False) -> Profile:
        """Where rank 0's time goes, on the draw of the last call."""
        steps = max(1, min(10, int(0.1 / step_s)))
        found = self.team.call("profile", steps=steps, peak_tflops=peak_tflops, is_costly=is_costly)
        return Profile.model_validate(found[0])

    def release(self) -> int:
        """Free all but the weights. Returns the free bytes on the fullest device."""
        free_bytes: int = min(self.team.call("release", self.allowance.setup_s))
        self.draw = None
        return free_bytes


def load_together(folders: Mapping[Side, Path]) -> None:
    """The sides load their files, and build their kernels, at the same time."""
    hashes = {}
    for side, folder in folders.items():
        files = [folder / rank_file_name(side._name, rank) for rank in range(side.team.size)]
        hashes[side] = [sha256(file.read_bytes()).hexdigest() for file in files]
        side.team.send("rank.load", folder=str(folder), name=side._name)
    for side, folder in folders.items():
        if side.team.receive(side.allowance.setup_s) != hashes[side]:
            raise FlatstepError(f"The workers loaded other code than {folder} held. Is something editing it?")
        side.folder = folder


def call_together(sides: Sequence[Side], draw: Draw, *, warming_up: bool = False, is_timed: bool = False) -> list[Call]:
    """The sides draw their inputs at the same time, and later digest their results at the same time.

    If the call `is_timed`, they make the step itself one after the other, while the rest are idle. Otherwise they make
    it at once, and with several sides the times mean nothing.
    """
    for side in sides:
        side.unfinished = draw
        side.team.send("prepare", **draw._asdict())
    for side in sides:
        side.team.receive(side.allowance.setup_s)
    for turn in [[side] for side in sides] if is_timed else [sides]:
        for side in turn:
            side._start_run(warming_up)
        for side in turn:
            side._end_run(draw, warming_up)
    for side in sides:
        side.team.send("check")
    return [side._end_call(draw) for side in sides]
