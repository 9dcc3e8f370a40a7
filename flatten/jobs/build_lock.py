"""Give `torch.utils.cpp_extension` a lock that dies with its process.

torch marks a build in progress by a file, and removes it afterwards. The gate kills candidates, so that file would
stay, and each later build of the extension, in training too, would wait for it for ever.
"""

from typing import Any

from filelock import FileLock
from torch.utils.file_baton import FileBaton


def use_build_lock() -> None:
    """Every rank then builds in its turn, and ninja finds the work done for all but the first."""

    def try_acquire(baton: Any) -> bool:
        baton.held = FileLock(f"{baton.lock_file_path}.flock")
        baton.held.acquire()
        return True

    patched: Any = FileBaton
    patched.try_acquire, patched.release = try_acquire, lambda baton: baton.held.release()
