"""The kernel kit: a Python module and a C++ header, of which a copy lies beside the rank files."""

from pathlib import Path

from flatten.kit.library import INCLUDE
from flatten.rank_files import kit_header_name, kit_name

_FOLDER = Path(__file__).parent
_HEADERS = ("base.h", "stopwatch.h", "vectors.h", "sums.h", "activations.h", "tiles.h", "matmul.h", "attention.h")


def header() -> str:
    return "\n".join((_FOLDER / part).read_text("utf-8") for part in _HEADERS) + "\n#pragma GCC visibility pop\n"


def kit_files(name: str) -> dict[str, bytes]:
    """The kit of the workload `name`, by file name."""
    return {kit_name(name): (_FOLDER / "library.py").read_bytes(), kit_header_name(name): header().encode()}


def library_lines(source_name: str, library_name: str, source: str, kit_file: str | None) -> list[str]:
    """A rank file's lines that build `source`. They first load `Library` from `kit_file`, if that is given."""
    loading = f'Library = runpy.run_path(str(Path(__file__).with_name("{kit_file}")))["Library"]'
    lines = ["import runpy", "from pathlib import Path", "", loading, ""] if kit_file else []
    return [*lines, f"{source_name} = r'''\n{INCLUDE}\n\n{source}\n'''", "", f"{library_name} = Library({source_name})"]
