"""One team's namespaces on one machine, which bubblewrap builds and an idle process holds."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from flatstep.errors import FlatstepError
from flatten.jobs.sandbox import build_cache, view
from flatten.jobs.sandbox.fence import Fence
from flatten.jobs.sandbox.plan import BoxPlan

_END_TIMEOUT_S = 5


def bwrap_arguments(plan: BoxPlan, cache: build_cache.BuildCache, devices: Path = Path("/dev")) -> list[str]:
    words = ["--unshare-user", "--unshare-pid", "--unshare-ipc", *([] if plan.is_spread else ["--unshare-net"])]
    # The holder keeps one harmless capability, since no process may debug one that has more than itself.
    words += ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL", "--cap-add", "CAP_WAKE_ALARM"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for device in plan.devices(devices):
        words += ["--dev-bind", str(device), f"/dev/{device.name}"]
    writable = {plan.exchange: plan.exchange, build_cache.place(): cache.folder}
    return words + view.mounts(*plan.readable(cache), writable=writable, empty=plan.scratch)


class Box:
    """An empty sandbox for ranks to enter. Closing it kills every process in it."""

    def __init__(self, plan: BoxPlan) -> None:
        if not (bwrap := shutil.which("bwrap")):
            raise FlatstepError(f"bubblewrap (bwrap) is not installed on {socket.gethostname()}.")
        self.plan, self.cache = plan, build_cache.BuildCache(plan.scratch)
        arguments = bwrap_arguments(plan, self.cache)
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
        self.entry = {"holder": self.holder}

    def is_as_new(self, plan: BoxPlan) -> bool:
        """Whether a box that was made from `plan` now would have the same files in it."""
        return self._bwrap.poll() is None and self._made_from == list(_identities(bwrap_arguments(plan, self.cache)))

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
        self.by_team: dict[int, Box | Fence] = {}
        self._spare: Box | None = None
        self._why_no_box = ""

    def open(self, team: int, plan: BoxPlan) -> Box | Fence:
        """Where bubblewrap does not work, it gives a fence."""
        spare, self._spare = self._spare, None
        if spare and not spare.is_as_new(plan):
            spare.close()
            spare = None
        self.by_team[team] = spare or self._new(plan)
        return self.by_team[team]

    def _new(self, plan: BoxPlan) -> Box | Fence:
        if not self._why_no_box:
            try:
                return Box(plan)
            except FlatstepError as failure:
                self._why_no_box = str(failure)
        try:
            return Fence(plan)
        except FlatstepError as failure:
            raise FlatstepError(f"{self._why_no_box}\n{failure}") from None

    def make_spare(self, like_team: int) -> None:
        if isinstance(self.by_team.get(like_team), Box) and not self._spare:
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
