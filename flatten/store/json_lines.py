"""An append-only file of JSON lines, which a kill or a full disk at any moment leaves readable."""

import os
from contextlib import suppress
from pathlib import Path

from flatstep.files.writing import writing


class JsonLines:
    """One such file."""

    def __init__(self, path: Path) -> None:
        self.path, self._whole_bytes = path, 0

    def read(self, first_only: bool = False) -> list[bytes]:
        """What follows the last newline is a line that a kill cut short. It is left out, and `append` replaces it."""
        with self.path.open("rb") as file:
            *lines, _ = (file.readline() if first_only else file.read()).split(b"\n")
        self._whole_bytes = sum(len(line) + 1 for line in lines)
        return lines

    def append(self, text: str) -> None:
        line = text.encode() + b"\n"
        with writing(self.path):
            try:
                with self.path.open("ab") as file:
                    file.truncate(self._whole_bytes)
                    file.write(line)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                with suppress(OSError):
                    os.truncate(self.path, self._whole_bytes)
                raise
        self._whole_bytes += len(line)
