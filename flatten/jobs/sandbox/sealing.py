"""Close the ways out that namespaces leave open, with a seccomp filter on all of a rank's threads.

A Unix socket in a readable folder can be connected to, although the folder is read-only. And ranks on several machines
have the real network, so once they are connected to each other, they may make no more connections at all.
"""

import ctypes
import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flatstep.errors import FlatstepError

_ALLOW, _DENY = ctypes.c_uint32(0x7FFF0000), ctypes.c_uint32(0x00050000 | errno.EPERM)
_ALL_THREADS, _KEEP_SPECULATION = 4, 7  # attributes of a filter; without the second, older kernels slow the process
_EQUAL, _ABOVE, _MASKED_EQUAL = 4, 6, 7

# io_uring opens sockets without the calls below, and the kernel's keyrings are the same in every namespace.
_NEVER = ("io_uring_setup", "keyctl", "add_key", "request_key")
_CONNECTING = ("socket", "connect", "bind", "listen", "accept", "accept4")
_FLAGS_ARGUMENT = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}


class _Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("how", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


@contextmanager
def nccl_settings(is_spread: bool) -> Iterator[None]:
    """NCCL reads its variables once, as it starts. This one is then taken back, since they count as conditions."""
    name, value = ("NCCL_RUNTIME_CONNECT", "0") if is_spread else ("NCCL_SOCKET_IFNAME", "lo")
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def seal(is_spread: bool, uses_nccl: bool) -> None:
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise FlatstepError(f"libseccomp is not installed on {socket.gethostname()}.") from None
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    library.seccomp_attr_set(rules, _KEEP_SPECULATION, 1)
    results = [library.seccomp_attr_set(rules, _ALL_THREADS, 1)]
    for name, *conditions in _denied(is_spread, uses_nccl):
        number = library.seccomp_syscall_resolve_name(name.encode())
        comparisons = (_Comparison * len(conditions))(*conditions)
        results.append(library.seccomp_rule_add_array(rules, _DENY, number, len(conditions), comparisons))
    if failed := min(results) or library.seccomp_load(rules):
        raise FlatstepError(f"seccomp does not work on {socket.gethostname()}: {os.strerror(-failed)}.")


def connect_all_pairs(groups: list[Any]) -> None:
    """Whatever it is told, NCCL connects two ranks for an all-to-all only when they first take part in one."""
    import torch
    import torch.distributed as dist

    for group in groups:
        sent = torch.zeros(group.size(), device="cuda")
        dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
    torch.cuda.synchronize()


def _denied(is_spread: bool, uses_nccl: bool) -> Iterator[tuple[Any, ...]]:
    """Each is a system call, with the conditions on its arguments under which it fails."""
    yield from ((name,) for name in _NEVER)
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # such a pair can also send to any other Unix socket
        yield "socketpair", (1, _MASKED_EQUAL, 0xF, kind)
    if is_spread:
        yield from ((name,) for name in _CONNECTING)
        for name, argument in _FLAGS_ARGUMENT.items():  # this flag connects too
            yield name, (argument, _MASKED_EQUAL, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN)
        return
    # These families end at the sandbox's own loopback. NCCL passes GPU memory between ranks through Unix sockets.
    allowed = {socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, *([socket.AF_UNIX] if uses_nccl else [])}
    yield "socket", (0, _ABOVE, max(allowed), 0)
    yield from (("socket", (0, _EQUAL, family, 0)) for family in range(max(allowed)) if family not in allowed)
