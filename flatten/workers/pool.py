"""Launch torchrun once, and fork teams of workers from it."""

import contextlib
import itertools
import select
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from flatstep.files.target import Target
from flatten.workers.channel import Channel
from flatten.workers.closing import Closing
from flatten.workers.cluster import Cluster
from flatten.workers.team import Team, TeamFailure, answer_about
from flatten.workers.torchrun import EXCHANGE, STAGED, Launch, Torchrun

_LAUNCH_TIMEOUT_S = 900.0
_JOIN_TIMEOUT_S = 300.0


@dataclass(frozen=True)
class Sandbox:
    """What a team's sandbox is made from, besides what every sandbox has."""

    needed: list[list[str]]
    """For each machine, the workload's files and folders."""
    granted: list[str]
    """What the user has made readable."""
    digests_for: Callable[[Path], list[str]]
    """The digest of a folder's rank files, and then those of the files whose build cache they may start from."""


class NoSandbox(FlatstepError):
    """A machine could not make a sandbox."""


class Pool(Closing):
    """The warm ranks of one target. They end with `close`, or with this process however it ends."""

    def __init__(
        self,
        target: Target,
        threads: int,
        preloads: Sequence[str] = (),
        machines: Machines | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        """With several `machines`, this waits for the others to join."""
        machines = machines or Machines()
        self.target, self.is_spread = target, machines.nnodes > 1
        self._launch = Launch(
            machines.ranks_each(target), threads, tuple(preloads), machines.nnodes, machines.rdzv_endpoint
        )
        self.measured_peaks: dict[str, float] = {}
        """One rank's TFLOPS, by dtype."""
        self._has_had_sandbox = False
        self._team_numbers = itertools.count()
        self._zygotes: list[Channel] = []
        self.torchrun = Torchrun()
        self.scratch = self.torchrun.scratch
        self._cluster = Cluster(self.torchrun.address)
        self._shut_down = weakref.finalize(self, _shut_down, self.torchrun, self._zygotes, self._cluster)
        try:
            self._cluster.gather(machines, target, say)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._shut_down()

    @property
    def is_warm(self) -> bool:
        # A zygote speaks only when asked, so one that is readable now has died.
        return bool(self._zygotes) and not select.select(self._zygotes, [], [], 0)[0]

    def fork(self, blocking_launches: bool = False, sandbox: Sandbox | None = None, on_device: bool = True) -> Team:
        """A fresh process on every rank, in a process group of their own.

        With `blocking_launches` each CUDA kernel is waited for, so that a fault is raised by the line that caused it.
        A team in a `sandbox` must be told to `seal` it, in case its job has not done so.
        A team that is not `on_device` claims no GPU, and its sandbox has none.
        """
        if not self.is_warm:
            self.torchrun.end(_release(self._zygotes))
            self._cluster.launch(self._launch)
            self.torchrun.launch(self._launch, self._cluster.interface)
            self._zygotes.extend(self._accept(None))
        number = next(self._team_numbers)
        target = self.target if on_device else replace(self.target, hardware="cpu", one_card=False)
        entries = self._open_boxes(number, sandbox, target.device_type == "cuda") if sandbox else None
        self._tell_zygotes(do="fork", team=number, entries=entries)
        store = self.scratch / f"store-{number}"
        channels = self._accept(number)
        digests_for = sandbox.digests_for if sandbox else None
        team = Team(number, channels, list(self._zygotes), store, self._cluster.require_all, digests_for)
        if len(channels) < self.target.world_size:
            team.close()
            raise TeamFailure(team, "timeout", f"A forked rank did not report within {_JOIN_TIMEOUT_S:.0f} s.")
        meeting = {"store": str(store), "endpoint": self._launch.endpoint, "target": str(target)}
        team.call("join", _JOIN_TIMEOUT_S, scratch=str(self.scratch), blocking_launches=blocking_launches, **meeting)
        return team

    def require_sandbox(self, sandbox: Sandbox) -> None:
        """Raises `NoSandbox` or `TeamFailure` unless every machine can put a rank into one."""
        if not self._has_had_sandbox:
            with self.fork(sandbox=sandbox) as team:
                team.call("seal", _JOIN_TIMEOUT_S)
            self._has_had_sandbox = True

    def share(self, files: Mapping[str, bytes]) -> Path:
        """A new private folder with `files`, on every machine. A worker that is passed its path gets its own.

        In a sandbox it is read-only, unless it starts empty: then it is for one team to hand files to another.
        """
        folder = Path(tempfile.mkdtemp(dir=self.scratch / (STAGED if files else EXCHANGE)))
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        self._cluster.put(str(folder.relative_to(self.scratch)), files)
        return folder

    @contextlib.contextmanager
    def shared(self, files: Mapping[str, bytes]) -> Iterator[Path]:
        """The same, for a while."""
        folder = self.share(files)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            self._cluster.drop(str(folder.relative_to(self.scratch)))

    def ask_machines(self, **order: Any) -> list[Any]:
        """The other machines' answers."""
        return self._cluster.ask(**order)

    def _tell_zygotes(self, **order: Any) -> None:
        for zygote in self._zygotes:
            with contextlib.suppress(OSError):
                zygote.send(order)

    def _open_boxes(self, team: int, sandbox: Sandbox, on_gpu: bool) -> list[Any]:
        """Each machine's first zygote makes one. Returns how to enter them, by machine."""
        kind = {"on_gpu": on_gpu, "is_spread": self.is_spread}
        self._tell_zygotes(do="open_box", team=team, needed=sandbox.needed, granted=sandbox.granted, **kind)
        answers = [answer_about(team, zygote) for zygote in self._zygotes[:: self._launch.ranks]]
        for answer in answers:
            if not answer or "problem" in answer:
                self._cluster.require_all()
                raise NoSandbox(answer["problem"] if answer else "torchrun's worker is gone.")
        return [answer["entry"] for answer in answers]

    def _accept(self, team: int | None) -> list[Channel]:
        """A channel to each rank of `team` that reports in time, or with None to all the zygotes."""
        found: dict[int, Channel] = {}
        deadline = time.monotonic() + (_LAUNCH_TIMEOUT_S if team is None else _JOIN_TIMEOUT_S)
        while len(found) < self.target.world_size:
            if select.select([self.torchrun.listener], [], [], 0.2)[0]:
                channel = Channel(self.torchrun.listener.accept()[0])
                greeting = channel.receive()
                if greeting and greeting["team"] == team:
                    found[greeting["rank"]] = channel
                continue
            logs = [log for log in (*self._cluster.ask(do="failure"), self.torchrun.failure()) if log is not None]
            is_late = time.monotonic() > deadline
            if logs or (is_late and team is None):
                raise FlatstepError(f"torchrun's workers did not start:\n{''.join(logs[:1])}")
            if is_late:
                break
        return [found[rank] for rank in sorted(found)]


def _release(zygotes: list[Channel]) -> float:
    """Returns the seconds that they may take to leave."""
    grace_s = 5 if zygotes else 0
    while zygotes:
        zygotes.pop().close()
    return grace_s


def _shut_down(torchrun: Torchrun, zygotes: list[Channel], cluster: Cluster) -> None:
    grace_s = _release(zygotes)
    cluster.close()
    torchrun.close(grace_s)
