"""One team's namespaces on one machine, which bubblewrap builds and an idle process holds."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flatstep.errors import FlatstepError
from flatten.jobs.sandbox import build_cache, view
from flatten.workers.torchrun import EXCHANGE, STAGED

_GPU_DEVICES = ("nvidia*", "gdrdrv", "kfd", "dri", "dxg")
_END_TIMEOUT_S = 5


@dataclass(frozen=True)
class BoxPlan:
    """What a box is made from. `needed` and `granted` are as in `view.mounts`."""

    scratch: Path
    needed: list[str]
    granted: list[str]
    on_gpu: bool
    is_spread: bool

    def arguments(self, cache: build_cache.BuildCache, devices: Path = Path("/dev")) -> list[str]:
        words = ["--unshare-user", "--unshare-pid", "--unshare-ipc", *([] if self.is_spread else ["--unshare-net"])]
        # The holder keeps one harmless capability, since no process may debug one that has more than itself.
        words += ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL", "--cap-add", "CAP_WAKE_ALARM"]
        words += ["--proc", "/proc", "--dev", "/dev"]
        for pattern in (*_GPU_DEVICES, *(["infiniband"] if self.is_spread else [])) if self.on_gpu else ():
            for device in sorted(devices.glob(pattern)):
                words += ["--dev-bind", str(device), f"/dev/{device.name}"]
        return words + view.mounts(
            needed=[Path.cwd(), *map(Path, self.needed)],
            granted=[self.scratch / STAGED, cache.shelf, *map(Path, self.granted)],
            writable={self.scratch / EXCHANGE: self.scratch / EXCHANGE, build_cache.place(): cache.folder},
            empty=self.scratch,
        )


class Box:
    """An empty sandbox for ranks to enter. Closing it kills every process in it."""

    def __init__(self, plan: BoxPlan) -> None:
        if not (bwrap := shutil.which("bwrap")):
            raise FlatstepError(f"bubblewrap (bwrap) is not installed on {socket.gethostname()}.")
        self.plan, self.cache = plan, build_cache.BuildCache(plan.scratch)
        arguments = plan.arguments(self.cache)
        self._made_from = list(_identities(arguments))
        read_fd, write_fd = os.pipe()
        command = [bwrap, *arguments, "--info-fd", str(write_fd), "sh", "-c", "echo && exec sleep 2000000000"]
        pipe = subprocess.PIPE
        with os.fdopen(read_fd) as info:
            with os.fdopen(write_fd, "w"):
                self._bwrap = subprocess.Popen(command, stdout=pipe, stderr=pipe, pass_fds=[write_fd])
            assert self._bwrap.stdout and self._bwrap.stderr
            with self._bwrap.stdout as output, self._bwrap.stderr as errors:
                if not output.readline():  # the line comes once everything is mounted
                    words = errors.read().decode(errors="replace").strip()
                    self._bwrap.wait()
                    raise FlatstepError(f"bubblewrap does not work on {socket.gethostname()}: {words}")
            self.holder: int = json.loads(info.read())["child-pid"]
            """The id of the first process in the namespaces."""

    def is_as_new(self, plan: BoxPlan) -> bool:
        """Whether a box that was made from `plan` now would have the same files in it."""
        return self._bwrap.poll() is None and self._made_from == list(_identities(plan.arguments(self.cache)))

    def close(self) -> None:
        if self._bwrap.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.holder, signal.SIGKILL)
        # The holder can end only when each rank has been reaped by its zygote, and that may be dead.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._bwrap.wait(_END_TIMEOUT_S)
        self.cache.shelve()


class Boxes:
    """A machine's boxes. One is made ahead, while a team is building its workload, so that the next need not wait."""

    def __init__(self) -> None:
        self.by_team: dict[int, Box] = {}
        self._spare: Box | None = None

    def open(self, team: int, plan: BoxPlan) -> Box:
        spare, self._spare = self._spare, None
        if spare and not spare.is_as_new(plan):
            spare.close()
            spare = None
        self.by_team[team] = spare or Box(plan)
        return self.by_team[team]

    def make_spare(self, like_team: int) -> None:
        if like_team in self.by_team and not self._spare:
            with contextlib.suppress(FlatstepError, OSError):  # `open` will meet it again, and report it
                self._spare = Box(self.by_team[like_team].plan)

    def close(self, team: int) -> None:
        if team in self.by_team:
            self.by_team.pop(team).close()

    def close_all(self) -> None:
        for box in filter(None, (*self.by_team.values(), self._spare)):
            box.close()


def _identities(arguments: list[str]) -> Iterator[tuple[str, int | None]]:
    """A mount stays with the file that it was made on, even when another file takes that name."""
    for word in arguments:
        try:
            yield word, os.stat(word).st_ino if word.startswith("/") else None  # noqa: PTH116 (Path's is slower)
        except OSError:
            yield word, None
