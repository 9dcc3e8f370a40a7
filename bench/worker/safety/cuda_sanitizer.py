"""Repeat the launches of the kit's CUDA kernels under NVIDIA's compute-sanitizer.

That must start the process that it checks, and workers are forked. So each kernel's first launch is saved with
its inputs, and `launch_again.py` repeats them. A launch that has passed leaves a mark in the kit's cache, and is not
repeated while its machine code, its layouts and its grid stay the same.
"""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from bench.faults import FAULT_STATUS
from bench.worker.safety.lines import Lines
from bench.worker.safety.machine_code import machine_code
from flatten.kit.library import cache_folder

_TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")
_PROGRAM = Path(__file__).with_name("launch_again.py")
_IN_THE_SANDBOX = (
    " The sandbox allows no Unix sockets, which a new process needs to start CUDA. "
    "If you trust the candidates, as you may the built-in rewrites, run with --sandbox off."
)


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}{os.pathsep}{toolkit}")


@dataclass
class _Saved:
    """The launches of one library's kernels that have yet to pass."""

    folder: Path
    marks: list[Path] = field(default_factory=list)


class Launches:
    """Saves the first launch of each CUDA kernel that is made within `saving`, and has those checked."""

    def __init__(self, lines: Lines) -> None:
        self._lines, self.has_kernels = lines, False
        self._scratch: Path | None = None
        self._saved: dict[str, _Saved] = {}  # by source
        self._cubins: dict[str, Path] = {}

    def take_over(self, kit: dict[str, Any]) -> None:
        """`kit` holds the globals of a kit for GPUs."""
        launches, base, build_cubin = self, kit["CudaLibrary"], kit["build_cubin"]

        def noting_cubin(source: str, architecture: str) -> Path:
            self._cubins[source] = build_cubin(source, architecture)
            return self._cubins[source]

        class SavingLibrary(base):  # type: ignore[misc, valid-type]
            def __init__(self, source: str) -> None:
                super().__init__(source)
                self._source, launches.has_kernels = source, True

            def kernel(self, name: str, *args: Any, **kwargs: Any) -> Callable[..., Any]:
                launch = {"kit": kit["__file__"], "source": self._source, "args": (name, *args), "kwargs": kwargs}
                return launches._saving(super().kernel(name, *args, **kwargs), launch)

        kit["CudaLibrary"], build_cubin.__globals__["build_cubin"] = SavingLibrary, noting_cubin

    @contextmanager
    def saving(self, scratch: Path) -> Iterator[None]:
        self._scratch = scratch
        yield
        self._scratch = None

    def sanitize(self) -> dict[str, str]:
        """The first `fault` that a tool finds in a kernel, or a `note` on the tools that did not run, or neither."""
        torch.cuda.empty_cache()  # the tools' process needs the room
        failures: dict[str, str] = {}
        for source, saved in self._saved.items():
            has_passed = True
            for tool in _TOOLS:
                result = _run(tool, saved.folder)
                report = "\n".join(re.findall(r"^=+ (?!COMPUTE-SANITIZER)(.+)", result.stdout, re.M))[:1500]
                places = dict.fromkeys(re.findall(r"\b(source|kit\.h):(\d+)", report))
                if result.returncode and places:
                    at = [f"At {self._lines.quote_source(source, int(n))}" for file, n in places if file == "source"]
                    return {"fault": "\n".join([f"compute-sanitizer's {tool} found a fault.", *at, report])}
                if result.returncode:
                    failures[tool], has_passed = report or _error_in(result.stderr), False
            for mark in saved.marks if has_passed else ():
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
        if not failures:
            return {}
        tools, first = ", ".join(failures), next(iter(failures.values()))
        cure = "" if _has_unix_sockets() else _IN_THE_SANDBOX
        return {"note": f"Warning: compute-sanitizer could not run its {tools}: {first.strip()}{cure}"}

    def _saving(self, call: Callable[..., Any], launch: dict[str, Any]) -> Callable[..., Any]:
        is_seen = False

        def saving(*inputs: torch.Tensor | int) -> Any:
            nonlocal is_seen
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if self._scratch and not is_seen and not is_capturing:
                is_seen = True
                self._save_unless_passed(launch, inputs)
            return call(*inputs)

        return saving

    def _save_unless_passed(self, launch: dict[str, Any], inputs: tuple[torch.Tensor | int, ...]) -> None:
        source, sizes = launch["source"], [each for each in inputs if isinstance(each, int)]
        key = hashlib.sha256(machine_code(self._cubins[source].read_bytes(), launch["args"][0]))
        key.update(repr((launch["args"], launch["kwargs"], sizes)).encode())
        if (mark := cache_folder() / "sanitized" / key.hexdigest()[:32]).exists():
            return
        if source not in self._saved:
            self._saved[source] = _Saved(Path(tempfile.mkdtemp(dir=self._scratch)))
        saved = self._saved[source]
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        torch.save(launch | {"inputs": inputs, "device": device}, saved.folder / f"{len(saved.marks):04}.pt")
        saved.marks.append(mark)


def _run(tool: str, folder: Path) -> subprocess.CompletedProcess[str]:
    options = ["--tool", tool, "--error-exitcode", str(FAULT_STATUS), "--print-limit", "1", "--report-api-errors", "no"]
    command = [str(find_sanitizer()), *options, sys.executable, "-P", str(_PROGRAM), str(folder)]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that each tensor is an allocation
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)


def _error_in(output: str) -> str:
    """The line of a traceback that names the error. torch follows a CUDA error with lines of advice."""
    return "".join(re.findall(r"^[\w.]+Error: .*", output, re.M)[-1:])[:300] or output[-300:]


def _has_unix_sockets() -> bool:
    try:
        socket.socket(socket.AF_UNIX).close()
    except PermissionError:
        return False
    return True
