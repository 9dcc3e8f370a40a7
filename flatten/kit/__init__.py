"""The kernel kit: a Python module and a C++ header, of which a copy lies beside the rank files."""

from pathlib import Path

from flatten.rank_files import kit_header_name, kit_name

_FOLDER = Path(__file__).parent
_HEADERS = ("base.h", "stopwatch.h", "vectors.h", "sums.h", "activations.h", "tiles.h", "matmul.h", "attention.h")


def header() -> str:
    return "\n".join((_FOLDER / part).read_text("utf-8") for part in _HEADERS) + "\n#pragma GCC visibility pop\n"


def kit_files(name: str) -> dict[str, bytes]:
    """The kit of the workload `name`, by file name."""
    return {kit_name(name): (_FOLDER / "library.py").read_bytes(), kit_header_name(name): header().encode()}
