"""The kernel kit: a Python module and a C++ header, of which a copy lies beside the rank files."""

from pathlib import Path

from flatstep.files.rank_files import kit_header_name, kit_name
from flatten.kit.library import INCLUDE

LIBRARY_CLASSES = {"cpu": "Library", "cuda": "CudaLibrary"}

_FOLDER = Path(__file__).parent
_HEADERS = (
    "base.h",
    "stopwatch.h",
    "kept.h",
    "random.h",
    "vectors.h",
    "narrow.h",
    "sums.h",
    "activations.h",
    "gelu.h",
    "layer_norm.h",
    "batch_norm.h",
    "softmax.h",
    "tiles.h",
    "zero_rows.h",
    "matmul.h",
    "bf16_matmul.h",
    "attention.h",
)
_CUDA_HEADERS = ("cuda/formats.h", "cuda/memory.h", "cuda/activations.h", "cuda/folds.h")


def header() -> str:
    return _joined(_HEADERS) + "\n#pragma GCC visibility pop\n"


def kit_files(name: str, device_type: str = "cpu") -> dict[str, bytes]:
    """The kit of the workload `name`, by file name. That of a GPU has the CPU's too."""
    module, text = _joined(("library.py", "rows.py")), header()
    if device_type == "cuda":
        lines = _joined(("cuda_library.py",)).splitlines(keepends=True)
        module += "\n\n" + "".join(line for line in lines if not line.startswith("from flatten."))
        text = f"#ifdef __CUDACC__\n\n{_joined(_CUDA_HEADERS)}\n#else\n\n{text}\n#endif\n"
    return {kit_name(name): module.encode(), kit_header_name(name): text.encode()}


def library_lines(
    source_name: str, library_name: str, source: str, kit_file: str | None, library_class: str = "Library"
) -> list[str]:
    """A rank file's lines that build `source`. They first load the class from `kit_file`, if that is given."""
    loading = f'{library_class} = runpy.run_path(str(Path(__file__).with_name("{kit_file}")))["{library_class}"]'
    lines = ["import runpy", "from pathlib import Path", "", loading, ""] if kit_file else []
    lines += [f"{source_name} = r'''\n{INCLUDE}\n\n{source}\n'''", ""]
    return [*lines, f"{library_name} = {library_class}({source_name})"]


def _joined(parts: tuple[str, ...]) -> str:
    return "\n".join((_FOLDER / part).read_text("utf-8") for part in parts)
