"""One machine's torchrun, with the private folder and the socket through which its workers are reached."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from flatstep import home
from flatstep.files.variables import for_start_up
from flatten.store.redaction import is_secret

STAGED, EXCHANGE = "staged", "exchange"
"""The parts of the private folder that a sandbox has. It can read the first, and write to the second."""


@dataclass(frozen=True)
class Launch:
    """The arguments of one torchrun."""

    ranks: int
    """On each machine."""
    threads: int
    preloads: tuple[str, ...]
    nnodes: int = 1
    endpoint: str | None = None
    node_rank: int = 0


class Torchrun:
    """Launches torchrun, and ends it with all its workers."""

    def __init__(self) -> None:
        # Mode 0700, which keeps other users from the socket and from the code that workers load.
        self.scratch = Path(tempfile.mkdtemp(prefix="flatstep-"))
        for name in (STAGED, EXCHANGE):
            (self.scratch / name).mkdir()
        self.listener = socket.socket(socket.AF_UNIX)
        # A socket's path is limited to about 100 bytes, and TMPDIR may be longer.
        self._folder_fd = os.open(self.scratch, os.O_RDONLY)
        self.address = f"/proc/{os.getpid()}/fd/{self._folder_fd}/socket"
        self.listener.bind(self.address)
        self.listener.listen(socket.SOMAXCONN)
        self.process: subprocess.Popen[bytes] | None = None

    def launch(self, launch: Launch, interface: str = "lo") -> None:
        command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nnodes={launch.nnodes}", "--max-restarts=0"]
        # Never the c10d rendezvous over TCP: its store listens on every interface, has no authentication, and holds
        # state that torchrun unpickles. The static one reads only JSON from its store.
        if launch.endpoint:
            command += [
                "--rdzv-backend=static",
                f"--rdzv-endpoint={launch.endpoint}",
                f"--node-rank={launch.node_rank}",
            ]
        else:
            rendezvous = self.scratch / "rendezvous"
            rendezvous.unlink(missing_ok=True)
            command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={rendezvous}"]
            command += ["--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={launch.ranks}", f"--log-dir={self.scratch / 'torchrun'}", "--no-python"]
        command += [sys.executable, "-P", "-u", str(home.HOME / "flatstep/__main__.py"), "-m", "flatten.jobs.zygote"]
        with (self.scratch / "torchrun.log").open("wb") as log:
            self.process = subprocess.Popen(
                [*command, str(self.scratch), self.address, *launch.preloads],
                env=_environment(launch.threads, interface),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def failure(self) -> str | None:
        """The end of its log, if it has exited."""
        if self.process and self.process.poll() is None:
            return None
        return (self.scratch / "torchrun.log").read_text(errors="replace")[-3000:]

    def end(self, grace_s: float) -> None:
        """Zygotes end their children and leave when their channel closes. Whatever stays is killed."""
        torchrun, self.process, workers = self.process, None, []
        if torchrun is None:
            return
        with contextlib.suppress(psutil.Error):
            if torchrun.poll() is None:
                workers = psutil.Process(torchrun.pid).children(recursive=True)
        # torchrun gives each worker its own session, so killing torchrun's group would miss them.
        for worker in psutil.wait_procs(workers, timeout=grace_s)[1]:
            with contextlib.suppress(psutil.Error):
                worker.kill()
        torchrun.kill()
        torchrun.wait()

    def close(self, grace_s: float) -> None:
        self.listener.close()
        self.end(grace_s)
        os.close(self._folder_fd)
        shutil.rmtree(self.scratch, ignore_errors=True)


def nccl_log(environment: Mapping[str, str]) -> str | None:
    """Where the output of NCCL_DEBUG goes, if that is set. Of what a worker prints, only the end is kept."""
    if not environment.get("NCCL_DEBUG"):
        return None
    cache = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return environment.get("NCCL_DEBUG_FILE") or str(cache / "flatstep" / "nccl-%h-%p.log")  # the host and the process


def _environment(threads: int, interface: str) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not is_secret(name)}
    env.setdefault("GLOO_SOCKET_IFNAME", interface)
    if (log := nccl_log(env)) and not env.get("NCCL_DEBUG_FILE"):
        Path(log).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        env["NCCL_DEBUG_FILE"] = log
    return env | for_start_up(threads) | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
