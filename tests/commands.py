"""Run the commands as a user would."""

import contextlib
import io
import os
import random
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

PROJECT = Path(__file__).parents[1]
WORKLOADS = Path(__file__).with_name("workloads.py")


def workload(function):
    return f"{WORKLOADS}:{function}"


def run(module, *arguments, cwd, **options):
    """Runs `python -m module` in a process of its own."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)


def call(module, *arguments, cwd, env=None):
    """Does what `run` does, in this process. With the fixture `warm`, the command launches no torchrun either."""
    arguments, stdout, stderr = [module, *map(str, arguments)], io.StringIO(), io.StringIO()
    status = 0
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(mock.patch.object(sys, "argv", arguments))
        stack.enter_context(mock.patch.dict(os.environ, env or {}, clear=bool(env)))
        with contextlib.chdir(cwd), contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            try:
                runpy.run_module(module, run_name="__main__")
            except SystemExit as ending:
                status = ending.code
    return subprocess.CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())


def python(*arguments, ranks, cwd):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), *arguments]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0 and "run eagerly" not in process.stderr, process.stdout + process.stderr
    return process.stdout


def free_port():
    """The next one is free too. Both are below the range from which the system hands out ports."""
    while True:
        port = random.SystemRandom().randrange(20_000, 30_000)
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port


def git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    command = ["git", *identity, *map(str, arguments)]
    return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.strip()


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# A candidate's line that hangs under a new process name. That shows from outside a sandbox, and a file would not.
HANG = "open('/proc/self/comm', 'wb', 0).write(b'hanging'); time.sleep(600)"


def hanging_worker(top):
    """The process below `top` that has run `HANG`, if there is one."""
    for each in psutil.Process(top.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if each.name() == "hanging":
                return each
    return None
