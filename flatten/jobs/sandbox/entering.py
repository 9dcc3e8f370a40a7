"""Move a forked rank into a box or behind a fence, and take all its capabilities away."""

import ctypes
import fcntl
import itertools
import os
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from flatten.jobs.sandbox import build_cache, fence

_NS_GET_USERNS = 0xB701
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 24, 38
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def enter(entry: dict[str, Any]) -> None:
    """`entry` is a box's or a fence's. The process must have one thread."""
    _keep_nccl_log()
    if "holder" in entry:
        _join_namespaces(entry["holder"])
    else:
        fence.step_behind(**entry)
    _drop_capabilities()
    os.environ.update(build_cache.variables(), HF_HUB_OFFLINE="1")


def _join_namespaces(holder: int) -> None:
    """The process keeps its own id, so only its children are wholly inside."""
    folder = Path.cwd()
    with ExitStack() as stack:
        kinds = ("mnt", "pid", "ipc", "net", "user")
        theirs = {kind: stack.enter_context(Path(f"/proc/{holder}/ns/{kind}").open("rb")).fileno() for kind in kinds}
        # For a user other than root, bubblewrap nests two user namespaces, and the outer one owns the others.
        owner = fcntl.ioctl(theirs["mnt"], _NS_GET_USERNS)
        stack.callback(os.close, owner)
        to_join = [owner, *(fd for kind, fd in theirs.items() if not _same(fd, Path(f"/proc/self/ns/{kind}").stat()))]
        has_own_network = theirs["net"] in to_join
        if _same(theirs["user"], os.fstat(owner)):
            to_join.remove(theirs["user"])
        for fd in to_join:
            _check(_libc.setns(fd, 0), "setns")
    os.chdir(folder)
    if has_own_network:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def _drop_capabilities() -> None:
    """For good: running a program brings none back, even for root."""
    zero = ctypes.c_ulong(0)
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero), "prctl")
    for capability in itertools.count():
        if _libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(capability), zero, zero, zero):
            break  # the kernel has no more
    _check(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()), "capset")


def _keep_nccl_log() -> None:
    """The file is opened while it can still be reached, and NCCL finds it by its descriptor."""
    if os.environ.get("NCCL_DEBUG") and (name := os.environ.get("NCCL_DEBUG_FILE")):
        name = name.replace("%h", socket.gethostname()).replace("%p", str(os.getpid()))
        os.environ["NCCL_DEBUG_FILE"] = f"/proc/self/fd/{os.open(name, os.O_WRONLY | os.O_CREAT, 0o600)}"


def _same(fd: int, namespace: os.stat_result) -> bool:
    return os.path.samestat(os.fstat(fd), namespace)


def _check(result: int, call: str) -> None:
    if result:
        raise OSError(ctypes.get_errno(), f"{call} failed: {os.strerror(ctypes.get_errno())}")
