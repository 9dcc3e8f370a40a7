"""Each sandbox builds kernels in a cache of its own, which lies where the user's cache lies outside.

When the team ends, its cache goes on a shelf under the digest of the code that it ran. Sandboxes can only read the
shelf. So code can spoil no cache but its own, and the next team that runs it need not build again.
Every cache starts with what the workload itself builds, which is shelved under `WORKLOAD`.
"""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from flatten.kit.library import cache_folder
from flatten.workers.team import WORKLOAD

_SHELF = "built"
_MOST_SHELVED = 32
_MOST_VERSIONS = 3  # of one digest. Teams that have run at the same time have each built other things.
_OTHER_CACHES = ("TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


class BuildCache:
    """The cache as the zygote handles it: as a whole, and never by opening what a candidate has put there."""

    def __init__(self, scratch: Path) -> None:
        self.shelf, self.folder = scratch / _SHELF, Path(tempfile.mkdtemp(prefix="building-", dir=scratch))
        self.shelf.mkdir(exist_ok=True)
        self.digests: set[str] = set()
        """Of the rank files that the team has loaded. A cache that two of them have shared belongs to neither."""

    def shelve(self) -> None:
        if len(self.digests) == 1:
            kept = self.shelf / self.digests.pop()
            kept.mkdir(exist_ok=True)
            with contextlib.suppress(OSError):  # a candidate may have made its folder unusable
                self.folder.rename(kept / str(time.monotonic_ns()).zfill(20))
            for version in sorted(kept.iterdir())[:-_MOST_VERSIONS]:
                shutil.rmtree(version, ignore_errors=True)
        shelved = (each for each in self.shelf.iterdir() if each.name != WORKLOAD)
        unused = sorted(shelved, key=lambda each: each.stat().st_mtime)[:-_MOST_SHELVED]
        for folder in (self.folder, *unused):
            shutil.rmtree(folder, ignore_errors=True)


def place() -> Path:
    """Where the cache is mounted. It is made here, since it may lie in a folder that is read-only inside."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return cache_folder().absolute()


def variables() -> dict[str, str]:
    """These make Triton, torch and CUDA build in the same cache as the kit."""
    return {name: str(cache_folder() / name.lower()) for name in _OTHER_CACHES}


def fill(scratch: str, digests: list[str]) -> None:
    """In the sandbox: add a copy of the first of these caches that is on the shelf."""
    shelved = [folder for digest in digests if (folder := Path(scratch, _SHELF, digest)).exists()]
    if shelved and os.environ["LOCAL_RANK"] == "0":
        with contextlib.suppress(OSError):  # whatever is missing is built again
            for version in sorted(shelved[0].iterdir(), reverse=True):
                shutil.copytree(version, cache_folder(), symlinks=True, copy_function=_copy_new, dirs_exist_ok=True)


def _copy_new(source: str, target: str) -> None:
    if not os.path.lexists(target):  # a library that is there may be in use
        shutil.copy2(source, target)
