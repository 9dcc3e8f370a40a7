"""Run a training script as a user would, and optimize what it has recorded."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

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


def report(*arguments, **options):
    return json.loads(re.search(r"report (.*)", run(*arguments, **options).stdout)[1])


def optimized(open_session, root, rewrite=False, target="cpu", **flags):
    """Flattens what was recorded under a root. With `rewrite`, it also applies every rewrite, whatever that gains."""
    for chosen in each_workload(target, root, flags):
        with open_session(target, root, **chosen) as session:
            flatten(session)
            if rewrite:
                files, _ = all_rewrites(session, session.read(session.stored.optimized), root / "log")
                files.write(session.stored.optimized)
    return session.stored


def assert_the_parallel_example_works(open_session, root, flags, ranks, target):
    """Each rank ends on eager's state, when it records, when it trains flat and when it has resumed."""
    command = [Path(__file__).with_name("parallel_script.py"), *flags.split()]
    first = report(*command, "--steps", 3, cwd=root, ranks=ranks)
    assert first["attached"]["checksum"] == first["plain"]["checksum"]
    assert [folder.name for folder in root.glob("targets/*")] == [target]
    optimized(open_session, root, rewrite=True, target=target)
    steps = ["--steps", 3 if "--pp" in flags else 10, "--save", "checkpoint"]
    second = report(*command, *steps, cwd=root, ranks=ranks, mode="strict")
    assert second["attached"]["checksum"] == second["plain"]["checksum"]
    assert second["resumed"]["checksum"] == second["uninterrupted"]["checksum"]
    for counts in second["attached"]["counts"]:
        assert counts["flat"] >= 9 and counts["eager"] == (target != "cpu")
    assert all(counts["flat"] >= 3 for counts in second["resumed"]["counts"])
