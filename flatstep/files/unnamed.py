"""A file that gets its name only when it is whole, so that a process which is killed leaves nothing of it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self


class Unnamed:
    """Write to `file`, and then `publish` it. Only its owner can read it, unless it is given another `mode`."""

    def __init__(self, path: Path, mode: int = 0o600) -> None:
        self._path, self._partial, self._has_name = path, path.with_name(f".{path.name}.partial"), False
        try:
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode)
        except OSError:  # NFS has no such files. There the next writer replaces what a killed one has left.
            descriptor, self._has_name = os.open(self._partial, os.O_CREAT | os.O_TRUNC | os.O_WRONLY, mode), True
        self.file: BinaryIO = os.fdopen(descriptor, "wb")

    def publish(self) -> None:
        self.file.flush()
        if not self._has_name:
            self._partial.unlink(missing_ok=True)
            own_files = os.open("/proc/self/fd", os.O_PATH)  # given a folder, Python asks for the link to be followed
            try:
                os.link(str(self.file.fileno()), self._partial, src_dir_fd=own_files)
            finally:
                os.close(own_files)
        self._partial.replace(self._path)

    def close(self) -> None:
        with suppress(OSError):  # a full disk, which `publish` has reported
            self.file.close()
        self._partial.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
