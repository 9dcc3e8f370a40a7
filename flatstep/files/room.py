"""Say early that a workload cannot fit."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from flatstep.errors import FlatstepError
from flatstep.files.target import Target

COPIES = 3
"""Of a rank's weights: themselves, their gradients, and the copy from which each check draws new ones."""


class NoRoom(FlatstepError):
    """The workload needs more memory than is free."""


# These libraries raise plain errors, so their words are all that there is to go by.
_OUT_OF_MEMORY_TEXTS = (
    r"MemoryError|can't allocate memory|std::bad_alloc|Cannot allocate memory",  # the host
    r"out of memory|OUT_OF_MEMORY|cudaErrorMemoryAllocation",  # CUDA's runtime and driver; NCCL and Triton quote them
    r"CU[A-Z]+_(STATUS_)?\w*ALLOC(ATION)?_FAILED",  # cuBLAS, cuDNN, cuFFT, cuSOLVER and the like
    r"Failed to CUDA (host )?c?alloc",  # NCCL
)
_OUT_OF_MEMORY = re.compile("|".join(_OUT_OF_MEMORY_TEXTS))

# By the controllers' names, which version 2 lacks: the file with the limit, and the count of what cannot be reclaimed.
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def size_text(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def free_host_bytes() -> int:
    """What the machine has free, or less if a container or a Slurm job leaves this process less."""
    free: int = psutil.virtual_memory().available
    return min([free, *free_in_cgroups(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def free_in_cgroups(membership: Path, mount: Path) -> Iterator[int]:
    """Under each limit of the process's groups and of those above them. Slurm sets its limit some levels up."""
    with contextlib.suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in membership.read_text().splitlines()):
            if files := _CGROUP_FILES.get(controllers):
                (limit, used), own = files, Path(group.lstrip("/"))
                for folder in (mount / controllers / each for each in (own, *own.parents)):
                    with contextlib.suppress(OSError, ValueError, KeyError):  # no such group, or a limit of "max"
                        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                        yield int((folder / limit).read_text()) - int(counts[used])


def require_room(target: Target, rank_bytes: int, free_bytes: int, what: str = "weights, gradients and checks") -> None:
    """`free_bytes` is one GPU's, or the host's. All ranks share it on a CPU, and on a `_onecard` target."""
    is_shared = target.ranks_share_memory
    needed = rank_bytes * (target.world_size if is_shared else 1)
    if needed > free_bytes:
        raise NoRoom(
            f"The workload cannot fit on {target}: {what} need about {size_text(needed)}"
            f"{'' if is_shared else ' a GPU'}, and {size_text(free_bytes)} is free. "
            "Choose a smaller --model or batch, or spread it over more devices with fsdp. "
            "`python -m flatten --dry-run` traces it without allocating, and estimates its peak memory."
        )


def says_out_of_memory(words_of_a_library: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(words_of_a_library))
