"""One writer for each run, since a second one would overwrite the first one's lines in the log."""

import gc
from pathlib import Path

import filelock

from flatstep.errors import FlatstepError
from flatstep.files.writing import writing


def lock_run(folder: Path) -> filelock.BaseFileLock:
    """The lock is held until its `release`, or the end of the object or of the process."""
    file = folder / ".lock"
    lock = filelock.FileLock(file, thread_local=False, blocking=False)
    with writing(file):
        for _ in range(2):
            try:
                lock.acquire()
            except filelock.Timeout:
                gc.collect()  # the holder may be an object of this process that nothing refers to any more
            else:
                return lock
    raise FlatstepError(f"{folder} is locked by another command. Wait for that to end, or stop it.")
