"""Say what this machine has and lacks. It fails only if torch cannot compute on a GPU."""

import os
import platform
import shutil
import sys
from importlib import metadata

import torch

_PACKAGES = (
    "transformers",
    "pytest",
    "pytest-xdist",
    "pydantic",
    "tomlkit",
    "tenacity",
    "GitPython",
    "tree-sitter-cpp",
    "py-landlock",
)
_PROGRAMS = {
    "git": "so no loop can run; see --fetch",
    "bwrap": "so the sandbox needs Landlock",
    "compute-sanitizer": "so it checks kernels only if CUDA_HOME has it",
    "c++": "which torch.compile needs",
}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "is missing"


def main() -> None:
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {os.cpu_count()} cores")
    print(", ".join(f"{package} {_version(package)}" for package in _PACKAGES))
    for program in (program for program in _PROGRAMS if not shutil.which(program)):
        print(f"There is no {program} on PATH, {_PROGRAMS[program]}.")
    if not torch.cuda.is_available():
        sys.exit(f"This needs a GPU, and torch {torch.__version__} sees none.")
    card, (free, total) = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info()
    torch.ones(8, device="cuda").sum().item()
    print(
        f"{torch.cuda.device_count()} x {card.name}, sm_{card.major}{card.minor} with {card.multi_processor_count} "
        f"multiprocessors; {free / 2**30:.1f} of {total / 2**30:.1f} GiB are free"
    )


if __name__ == "__main__":
    main()
