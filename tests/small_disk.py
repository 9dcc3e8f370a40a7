"""A disk that can really be filled: a small tmpfs, which only one child process sees."""

import contextlib
import subprocess
import sys

import pytest

from tests.commands import PROJECT


def run_on_small_disk(function, folder):
    """Calls a module's `function` with `folder`, in a process for which that folder holds 4 MB."""
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m small "$0" && exec "$@"']
    if subprocess.run(["env", *mounted, folder, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    program = (
        f"import pathlib, sys, {function.__module__} as tests; tests.{function.__name__}(pathlib.Path(sys.argv[1]))"
    )
    command = [*mounted, folder, sys.executable, "-c", program, folder]
    process = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def fill(file):
    with contextlib.suppress(OSError):
        file.write_bytes(bytes(2**23))
