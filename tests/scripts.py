"""Run a training script as a user would, and optimize what it has recorded."""

import os
import re
import subprocess
import sys

from flatstep.files.stored import each_workload
from flatten.control.baseline import flatten
from tests.commands import free_port
from tests.rewriting import all_rewrites


def environment(mode="on"):
    return os.environ | {"FLATSTEP": mode, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def run(*arguments, cwd, ranks=None, mode="on"):
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = [sys.executable, *([*torchrun, f"--master-port={free_port()}"] if ranks else []), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(mode), capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def script(*arguments, **options):
    """The checksum, the numbers of flat and eager calls, and what flatstep said."""
    done = run(*arguments, **options)
    flat, eager = map(int, re.search(r"flat=(\d+), eager=(\d+)", done.stdout).groups())
    return re.search(r"checksum (\w+)", done.stdout)[1], flat, eager, done.stderr


def optimized(open_session, root, rewrite=False, target="cpu", **flags):
    """Flattens what was recorded under a root. With `rewrite`, it also applies every rewrite, whatever that gains."""
    for chosen in each_workload(target, root, flags):
        with open_session(target, root, **chosen) as session:
            flatten(session)
            if rewrite:
                files, _ = all_rewrites(session, session.read(session.stored.optimized), root / "log")
                files.write(session.stored.optimized)
    return session.stored
