"""Launch torchrun once, and fork teams of workers from it."""

import contextlib
import itertools
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from flatten.errors import FlatstepError
from flatten.redaction import is_secret
from flatten.target import Target
from flatten.workers.channel import Channel
from flatten.workers.team import Team

_LAUNCH_TIMEOUT_S = 900.0


class Pool:
    """The warm ranks of one target. They end with `close`, or with this process however it ends."""

    def __init__(self, target: Target, threads: int, preloads: Sequence[str] = ()) -> None:
        self.target = target
        # Mode 0700, which keeps other users from the socket and from the code that workers load.
        self.scratch = Path(tempfile.mkdtemp(prefix="flatstep-"))
        self._listener = socket.socket(socket.AF_UNIX)
        # A socket's path is limited to about 100 bytes, and TMPDIR may be longer.
        self._folder_fd = os.open(self.scratch, os.O_RDONLY)
        self._address = f"/proc/{os.getpid()}/fd/{self._folder_fd}/socket"
        self._listener.bind(self._address)
        self._listener.listen(4 * target.world_size)
        self._arguments = (threads, tuple(preloads))
        self._team_numbers = itertools.count()
        self._zygotes: list[Channel] = []
        self._launched: list[subprocess.Popen[bytes]] = []
        self.close = weakref.finalize(
            self, _shut_down, self._launched, self._zygotes, self._listener, self._folder_fd, self.scratch
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_warm(self) -> bool:
        # A zygote speaks only when asked, so one that is readable now has died.
        return bool(self._zygotes) and not select.select(self._zygotes, [], [], 0)[0]

    def fork(self) -> Team:
        """A fresh process on every rank, in a process group of their own."""
        if not self.is_warm:
            self._launch()
        number = next(self._team_numbers)
        for zygote in self._zygotes:
            zygote.send({"do": "fork", "team": number})
        channels, pids = self._accept(number)
        zygotes, store = list(self._zygotes), self.scratch / f"store-{number}"
        team = Team(channels, pids, lambda: _end_team(zygotes, number, store))
        team.call("join", store=str(store), device_type=self.target.device_type)
        return team

    def _launch(self) -> None:
        _end_torchrun(self._launched, self._zygotes)
        threads, preloads = self._arguments
        # The rendezvous is a private file. torchrun's default is a TCP store that listens on every interface,
        # has no authentication, and holds state that torchrun unpickles.
        rendezvous = self.scratch / "rendezvous"
        rendezvous.unlink(missing_ok=True)
        command = [sys.executable, "-P", "-m", "torch.distributed.run", "--nnodes=1", "--max-restarts=0"]
        command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={rendezvous}"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={self.target.world_size}"]
        command += [f"--log-dir={self.scratch / 'torchrun'}", "--no-python", sys.executable, "-P", "-u"]
        command += ["-m", "flatten.workers.zygote", str(self.scratch), self._address, *preloads]
        with (self.scratch / "torchrun.log").open("wb") as log:
            self._launched.append(
                subprocess.Popen(
                    command,
                    env=_environment(threads),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            )
        self._zygotes.extend(self._accept(None)[0])

    def _accept(self, team: int | None) -> tuple[list[Channel], list[int]]:
        """A channel to every rank of `team` (None for the zygotes), and their process ids."""
        found: dict[int, tuple[Channel, int]] = {}
        deadline = time.monotonic() + _LAUNCH_TIMEOUT_S
        while len(found) < self.target.world_size:
            if select.select([self._listener], [], [], 0.2)[0]:
                channel = Channel(self._listener.accept()[0])
                greeting = channel.receive()
                if greeting and greeting["team"] == team:
                    found[greeting["rank"]] = channel, greeting["pid"]
            elif self._launched[0].poll() is not None or time.monotonic() > deadline:
                log = (self.scratch / "torchrun.log").read_text(errors="replace")
                raise FlatstepError(f"torchrun's workers did not start:\n{log[-3000:]}")
        return [found[rank][0] for rank in sorted(found)], [found[rank][1] for rank in sorted(found)]


def _environment(threads: int) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not is_secret(name)}
    packages = Path(__file__).resolve().parents[2]
    if packages.name not in ("site-packages", "dist-packages"):  # a checkout, which may not be installed
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), env.get("PYTHONPATH")]))
    env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return env | {
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",  # numpy's, which would start a thread pool before the fork
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # lets imports ask for CUDA without spoiling the fork
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # or torchrun would open one for the workers
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def _end_team(zygotes: list[Channel], team: int, store: Path) -> list[dict[str, Any]]:
    for zygote in zygotes:
        with contextlib.suppress(OSError):
            zygote.send({"do": "end", "team": team})
    endings = []
    for zygote in zygotes:
        while (ending := zygote.receive()) and ending["team"] != team:
            pass  # the answer to an order that Ctrl-C cut short
        endings.append(ending or {"status": None, "output": "torchrun's worker is gone"})
    store.unlink(missing_ok=True)
    return endings


def _end_torchrun(launched: list["subprocess.Popen[bytes]"], zygotes: list[Channel]) -> None:
    """Zygotes end their children and leave when their channel closes. Whatever stays is killed."""
    while launched:
        torchrun, workers = launched.pop(), []
        with contextlib.suppress(psutil.Error):
            if torchrun.poll() is None:
                workers = psutil.Process(torchrun.pid).children(recursive=True)
        grace_s = 5 if zygotes else 0
        while zygotes:
            zygotes.pop().close()
        # torchrun gives each worker its own session, so killing torchrun's group would miss them.
        for worker in psutil.wait_procs(workers, timeout=grace_s)[1]:
            with contextlib.suppress(psutil.Error):
                worker.kill()
        torchrun.kill()
        torchrun.wait()


def _shut_down(
    launched: list["subprocess.Popen[bytes]"],
    zygotes: list[Channel],
    listener: socket.socket,
    folder_fd: int,
    scratch: Path,
) -> None:
    listener.close()
    _end_torchrun(launched, zygotes)
    os.close(folder_fd)
    shutil.rmtree(scratch, ignore_errors=True)
