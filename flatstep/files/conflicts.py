"""Recognize a file that git has left halfway through a merge."""

import re
from pathlib import Path

from flatstep.errors import FlatstepError

_MARKER = re.compile(rb"^(<{7}|>{7})( |\r?$)", re.M)


def require_no_conflict(path: Path, data: bytes) -> None:
    if marker := _MARKER.search(data):
        line = data.count(b"\n", 0, marker.start()) + 1
        raise FlatstepError(
            f"{path}, line {line}, has a conflict marker from a merge. Take one side's files whole, "
            "since a mixture of the two has not been proven."
        )
