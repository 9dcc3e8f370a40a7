"""A sandbox that needs no namespaces: Landlock limits a team's files, and the seccomp filter does the rest.

Containers and clusters often allow no user namespaces, and bubblewrap cannot work there.
"""

import os
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any

import py_landlock
from py_landlock import AccessFs, Landlock

from flatstep.errors import FlatstepError
from flatten.jobs.sandbox import build_cache, view
from flatten.jobs.sandbox.plan import BoxPlan

_SCOPES_SIGNALS = 6  # the version of Landlock that came with Linux 6.12
_PLAIN_DEVICES = ("null", "zero", "full", "random", "urandom")
_READ = AccessFs.READ_FILE | AccessFs.EXECUTE
_WRITE = _READ | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV
_CHANGE = AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.MAKE_SYM | AccessFs.MAKE_FIFO | AccessFs.REFER
_CHANGE |= AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR


def landlock_version() -> int:
    try:
        return int(py_landlock.get_abi_version())
    except py_landlock.LandlockError as error:
        raise FlatstepError(f"Landlock is not available on {socket.gethostname()}: {error}") from None


def lets_signals_out() -> bool:
    return landlock_version() < _SCOPES_SIGNALS


class Fence:
    """One team's private folders on one machine, and the files that its ranks may use."""

    def __init__(self, plan: BoxPlan) -> None:
        landlock_version()
        self.plan, self.cache = plan, build_cache.BuildCache(plan.scratch)
        self._home = Path(tempfile.mkdtemp(prefix="home-", dir=plan.scratch))
        (self._home / "tmp").mkdir()
        (self._home / "flatstep").symlink_to(self.cache.folder)
        readable, listable = view.allowed(*plan.readable(self.cache), empty=plan.scratch)
        writable = [self._home, self.cache.folder, plan.exchange, *(Path("/dev", name) for name in _PLAIN_DEVICES)]
        writable += [*plan.devices(), *([Path("/dev/shm")] if plan.on_gpu else [])]
        kinds = {"readable": readable, "listable": listable, "writable": writable}
        self.entry: dict[str, Any] = {"home": str(self._home)} | {k: list(map(str, x)) for k, x in kinds.items()}
        """The arguments of `step_behind`."""

    def close(self) -> None:
        self.cache.shelve()
        shutil.rmtree(self._home, ignore_errors=True)


def step_behind(home: str, readable: list[str], listable: list[str], writable: list[str]) -> None:
    """The process must have one thread. Of /proc it keeps its own folder, and those that belong to no process."""
    about_the_machine = [each for each in Path("/proc").iterdir() if not (each.name.isdigit() or each.is_symlink())]
    for entry in (*about_the_machine, Path("/proc/self")):
        os.open(entry, os.O_PATH)  # the kernel would forget these entries, and their rules with them
    rules = Landlock(strict=False).allow_all_network()  # the ranks have yet to connect
    for paths, access in (
        ([*readable, *about_the_machine], _READ),
        ([*writable, "/proc/self"], _WRITE),
        (listable, AccessFs(0)),
    ):
        for path in (str(each) for each in paths if os.access(str(each), os.F_OK)):
            of_a_folder = AccessFs.READ_DIR | (_CHANGE if access == _WRITE else 0) if Path(path).is_dir() else 0
            rules.add_path_rule(path, access=AccessFs(access | of_a_folder))
    rules.apply()
    os.environ.update(HOME=home, XDG_CACHE_HOME=home, TMPDIR=f"{home}/tmp")
    tempfile.tempdir = None
