"""A command's side: have an order carried out, by the workload's keeper if its workers are to stay warm."""

import os
import re
import socket
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from typing import Any

from filelock import FileLock

import flatstep
from agent.desk.orders import Answer, Order, Setting
from flatstep import home
from flatstep.errors import FlatstepError
from flatten.control.launcher import Say
from flatten.kit.library import cache_folder
from flatten.workers.channel import Channel

# Shells change other variables from one command to the next.
_VARIABLES = re.compile(
    "PATH|HOME|PYTHON|LD_|CXX|CUDA|CUBLAS|NCCL|NVIDIA|OMP_|MKL_|ONEDNN|DNNL|ATEN_|(PY)?TORCH|TRITON|GLOO_|HF_|GIT_|SSH_AUTH"
)
_TRIES = 3


def carry_out(setting: Setting, order: Order, keep_warm_s: float, say: Say, status: Say) -> Answer:
    """Other machines wait for one command, so with those nothing stays warm."""
    if not keep_warm_s or setting.stored.machines.nnodes > 1:
        from agent.desk.desk import Desk

        with Desk(setting, say, status) as desk:
            return desk.serve(order)
    variables = {name: value for name, value in os.environ.items() if _VARIABLES.match(name)}
    surroundings = sha256(repr((sys.executable, home.HOME, flatstep.__version__, sorted(variables.items()))).encode())
    call = {"setting": setting.model_dump(mode="json"), "order": order.model_dump(), "idle_s": keep_warm_s}
    folder = folder_of(setting)
    for _ in range(_TRIES):
        status("Waiting for the workers")
        keeper = _connect(folder)
        try:
            if answer := _converse(keeper, call | {"surroundings": surroundings.hexdigest()}, folder, say, status):
                return answer
        finally:
            keeper.close()
    raise _ended(folder)


def folder_of(setting: Setting) -> Path:
    """Only its owner can enter it, and a sandbox has a cache of its own in this place. Machines may share the cache."""
    key = sha256(repr((socket.gethostname(), setting.root, setting.target, setting.name)).encode())
    return cache_folder() / f"keeper-{key.hexdigest()[:16]}"


def _connect(folder: Path) -> Channel:
    """To the keeper that listens there, or else to a new one."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    opened = os.open(folder, os.O_RDONLY)
    try:
        if os.fstat(opened).st_uid != os.getuid() or os.fstat(opened).st_mode & 0o077:
            raise FlatstepError(f"{folder} is not yours alone. Remove it, or pass --keep-warm 0.")
        address, connected = f"/proc/self/fd/{opened}/socket", socket.socket(socket.AF_UNIX)  # a path has 100 bytes
        with FileLock(folder / "lock"):
            if connected.connect_ex(address):
                _start_keeper(address, folder)
                connected.connect(address)
        return Channel(connected)
    finally:
        os.close(opened)


def _start_keeper(address: str, folder: Path) -> None:
    Path(address).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, (folder / "log").open("wb") as log:
        listener.bind(address)
        listener.listen()
        keeper = [sys.executable, "-P", str(home.HOME / "flatstep/__main__.py"), "-m", "agent.desk.keeper"]
        subprocess.run(  # the shell ends at once, so the keeper is no child of this process
            ["/bin/sh", "-c", '"$@" &', "sh", *keeper, str(listener.fileno())],
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


def _converse(keeper: Channel, call: dict[str, Any], folder: Path, say: Say, status: Say) -> Answer | None:
    """None if the keeper has ended without taking the order."""
    try:
        keeper.send(call)
    except OSError:
        return None
    has_begun = False
    while message := keeper.receive():
        has_begun, [(kind, value)] = True, message.items()
        if kind == "answer":
            return Answer.model_validate(value)
        if kind == "error":
            raise FlatstepError(value["message"])
        (say if kind == "say" else status)(value)
    if has_begun:
        raise _ended(folder)
    return None


def _ended(folder: Path) -> FlatstepError:
    said = (folder / "log").read_text(errors="replace")[-2000:]
    return FlatstepError(f"The process that keeps the workers warm has ended. --keep-warm 0 does without it.\n{said}")
