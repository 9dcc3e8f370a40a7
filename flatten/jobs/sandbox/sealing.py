"""Close the ways out that namespaces or Landlock leave open, with a seccomp filter on all of a rank's threads.

A Unix socket in a readable folder can be connected to, although the folder is read-only. And ranks on several machines
or behind a fence have the real network, so once they are connected to each other, they may make no more connections.
"""

import ctypes
import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from flatstep.errors import FlatstepError
from flatten.jobs.sandbox.fence import lets_signals_out

_ALLOW, _DENY = ctypes.c_uint32(0x7FFF0000), ctypes.c_uint32(0x00050000 | errno.EPERM)
_PRETEND = ctypes.c_uint32(0x00050000)  # the call does nothing, and returns 0
_ALL_THREADS, _KEEP_SPECULATION = 4, 7  # attributes of a filter; without the second, older kernels slow the process
_UNEQUAL, _EQUAL, _ABOVE, _MASKED_EQUAL = 1, 4, 6, 7
_SET_OWNER = (8, 15)  # commands of fcntl that choose who gets a file's signals

# io_uring opens sockets without the calls below, and the kernel's keyrings are the same in every namespace.
_NEVER = ("io_uring_setup", "keyctl", "add_key", "request_key")
_CONNECTING = ("socket", "connect", "bind", "listen", "accept", "accept4")
_FLAGS_ARGUMENT = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}


class _Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("how", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


@contextmanager
def nccl_settings() -> Iterator[None]:
    """NCCL reads its variables once, as it starts. This one is then taken back, since they count as conditions."""
    name, value = ("NCCL_RUNTIME_CONNECT", "0") if has_real_network() else ("NCCL_SOCKET_IFNAME", "lo")
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class _Pending:
    """What a rank in a sandbox knows of its filter, until that is in force."""

    kind: Literal["box", "fence"] | None = None


def seal_later(kind: Literal["box", "fence"]) -> None:
    _Pending.kind = kind


def has_real_network() -> bool:
    return _Pending.kind == "fence" or os.environ["LOCAL_WORLD_SIZE"] != os.environ["WORLD_SIZE"]


def seal_now(groups: list[Any]) -> None:
    """Call this when the ranks have made their process `groups`, and before any of a workload's code runs.

    It does nothing outside a sandbox, or a second time.
    """
    import torch.distributed as dist

    if not _Pending.kind:
        return
    uses_nccl = dist.get_backend() == "nccl" and dist.get_world_size() > 1
    if has_real_network() and uses_nccl:
        _connect_all_pairs(groups)
    rules = [(_DENY, rule) for rule in _denied(has_real_network(), uses_nccl)]
    if _Pending.kind == "fence":
        rules += [*((_DENY, rule) for rule in _denied_by_a_fence()), *((_PRETEND, rule) for rule in _pretended())]
    _load(rules)
    _Pending.kind = None


def _load(chosen: list[tuple[ctypes.c_uint32, tuple[Any, ...]]]) -> None:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise FlatstepError(f"libseccomp is not installed on {socket.gethostname()}.") from None
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    library.seccomp_attr_set(rules, _KEEP_SPECULATION, 1)
    results = [library.seccomp_attr_set(rules, _ALL_THREADS, 1)]
    for action, (name, *conditions) in chosen:
        number = library.seccomp_syscall_resolve_name(name.encode())
        if number == -1:  # this libseccomp is older than the call
            continue
        comparisons = (_Comparison * len(conditions))(*conditions)
        results.append(library.seccomp_rule_add_array(rules, action, number, len(conditions), comparisons))
    if failed := min(results) or library.seccomp_load(rules):
        raise FlatstepError(f"seccomp does not work on {socket.gethostname()}: {os.strerror(-failed)}.")


def _connect_all_pairs(groups: list[Any]) -> None:
    """Whatever it is told, NCCL connects two ranks for an all-to-all only when they first take part in one."""
    import torch
    import torch.distributed as dist

    for group in groups:
        sent = torch.zeros(group.size(), device="cuda")
        dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
    torch.cuda.synchronize()


def _denied(has_network: bool, uses_nccl: bool) -> Iterator[tuple[Any, ...]]:
    """Each is a system call, with the conditions on its arguments under which it fails."""
    yield from ((name,) for name in _NEVER)
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # such a pair can also send to any other Unix socket
        yield "socketpair", (1, _MASKED_EQUAL, 0xF, kind)
    if has_network:
        yield from ((name,) for name in _CONNECTING)
        for name, argument in _FLAGS_ARGUMENT.items():  # this flag connects too
            yield name, (argument, _MASKED_EQUAL, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN)
        return
    # These families end at the sandbox's own loopback. NCCL passes GPU memory between ranks through Unix sockets.
    allowed = {socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, *([socket.AF_UNIX] if uses_nccl else [])}
    yield "socket", (0, _ABOVE, max(allowed), 0)
    yield from (("socket", (0, _EQUAL, family, 0)) for family in range(max(allowed)) if family not in allowed)


def _denied_by_a_fence() -> Iterator[tuple[Any, ...]]:
    """What namespaces would keep apart and Landlock does not: other processes, and memory that is shared with them."""
    names = "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl mq_open mq_unlink"
    names += " setpriority ioprio_set sched_setscheduler sched_setparam sched_setattr"
    names += " utime utimes futimesat utimensat"  # Landlock does not protect a file's times
    yield from ((name,) for name in names.split())
    yield "prlimit64", (0, _UNEQUAL, 0, 0)
    # Before Linux 6.2, Landlock lets any file be cut to nothing.
    yield from ((name,) for name in ("truncate", "openat2"))
    for name, argument in (("open", 1), ("openat", 2)):
        yield name, (argument, _MASKED_EQUAL, os.O_ACCMODE | os.O_TRUNC, os.O_TRUNC)
    if lets_signals_out():
        yield from ((name,) for name in ("tkill", "pidfd_send_signal"))
        for name in ("kill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"):
            yield name, (0, _UNEQUAL, os.getpid(), 0)
        yield from (("fcntl", (1, _MASKED_EQUAL, 0xFFFFFFFF, command)) for command in _SET_OWNER)


def _pretended() -> Iterator[tuple[Any, ...]]:
    """Linkers and build tools make these calls, and would stop at an error.

    Landlock does not protect a file's mode or owner. And a process that left its group would outlive its team.
    """
    names = "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat"
    names += " setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr setsid setpgid"
    yield from ((name,) for name in names.split())
    yield "sched_setaffinity", (0, _UNEQUAL, 0, 0)
