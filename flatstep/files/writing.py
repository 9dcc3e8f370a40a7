"""Writes whose errors name the file. Python's own do so only if it cannot be opened, and not if the disk is full."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from flatstep.errors import FlatstepError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FlatstepError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_files(files: Mapping[Path, bytes]) -> None:
    for path, data in files.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
