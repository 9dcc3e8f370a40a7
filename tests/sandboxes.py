"""Which kinds of sandbox this machine can make. Without either, the tests that run patches fail."""

import os

import pytest

from flatstep.errors import FlatstepError
from flatten.control.sandboxing import problem_with_bubblewrap
from flatten.jobs.sandbox.fence import landlock_version

DENIED = "bwrap: No permissions to create a new namespace"

try:
    HAS_LANDLOCK = landlock_version() > 0
except FlatstepError:
    HAS_LANDLOCK = False

HAS_SANDBOX = not problem_with_bubblewrap()
needs_sandbox = pytest.mark.skipif(not HAS_SANDBOX, reason="needs bubblewrap and user namespaces")
needs_landlock = pytest.mark.skipif(not HAS_LANDLOCK, reason="needs Landlock")


def without_namespaces(folder):
    """A PATH whose bwrap fails as it does in a container."""
    folder.mkdir()
    (folder / "bwrap").write_text(f"#!/bin/sh\necho '{DENIED}' >&2\nexit 1\n")
    (folder / "bwrap").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def without_any_sandbox(folder):
    """An environment in which Landlock's system calls are missing too, as under an older kernel."""
    path = without_namespaces(folder)
    (folder / "sitecustomize.py").write_text(
        "import ctypes, errno\n"
        "library = ctypes.CDLL('libseccomp.so.2')\n"
        "library.seccomp_init.restype = ctypes.c_void_p\n"
        "rules = ctypes.c_void_p(library.seccomp_init(0x7FFF0000))\n"
        "library.seccomp_rule_add_array(rules, 0x50000 | errno.ENOSYS, 444, 0, None)\n"
        "assert not library.seccomp_load(rules)\n"
    )
    return os.environ | {"PATH": path, "PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
