"""Repeat the launches of the kit's CUDA kernels under NVIDIA's compute-sanitizer.

That must start the process that it checks, and workers are forked. So each kernel's first launch is saved with
its inputs, and `launch_again.py` repeats them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bench.faults import FAULT_STATUS
from bench.worker.safety.lines import Lines

_TOOLS = ("memcheck", "initcheck", "racecheck", "synccheck")
_PROGRAM = Path(__file__).with_name("launch_again.py")


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}{os.pathsep}{toolkit}")


class Launches:
    """The first launch of each CUDA kernel, within `saving`."""

    def __init__(self, lines: Lines) -> None:
        self._lines, self.has_kernels = lines, False
        self._scratch: Path | None = None
        self._folders: dict[str, Path] = {}  # by source

    def take_over(self, kit: dict[str, Any]) -> None:
        """`kit` holds the globals of a kit for GPUs."""
        launches, base = self, kit["CudaLibrary"]

        class SavingLibrary(base):  # type: ignore[misc, valid-type]
            def __init__(self, source: str) -> None:
                super().__init__(source)
                self._source, launches.has_kernels = source, True

            def kernel(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
                launch = {"kit": kit["__file__"], "source": self._source, "args": args, "kwargs": kwargs}
                return launches._saving(super().kernel(*args, **kwargs), launch)

        kit["CudaLibrary"] = SavingLibrary

    @contextmanager
    def saving(self, scratch: Path) -> Iterator[None]:
        self._scratch = scratch
        yield
        self._scratch = None

    def sanitize(self) -> dict[str, str]:
        """The first `fault` that a tool finds in a kernel, or a `note` on why a tool did not run, or neither."""
        options = ["--error-exitcode", str(FAULT_STATUS), "--print-limit", "1", "--report-api-errors", "no"]
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that each tensor is an allocation
        for source, folder in self._folders.items():
            for tool in _TOOLS:
                command = [
                    str(find_sanitizer()),
                    "--tool",
                    tool,
                    *options,
                    sys.executable,
                    "-P",
                    str(_PROGRAM),
                    str(folder),
                ]
                result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
                report = "\n".join(re.findall(r"^=+ (?!COMPUTE-SANITIZER)(.+)", result.stdout, re.M))[:1500]
                places = dict.fromkeys(re.findall(r"\b(source|kit\.h):(\d+)", report))
                if result.returncode and places:
                    at = [f"At {self._lines.quote_source(source, int(n))}" for file, n in places if file == "source"]
                    return {"fault": "\n".join([f"compute-sanitizer's {tool} found a fault.", *at, report])}
                if result.returncode:
                    return {"note": f"compute-sanitizer could not run its {tool}: {report or result.stderr[-300:]}"}
        return {}

    def _saving(self, call: Callable[..., Any], launch: dict[str, Any]) -> Callable[..., Any]:
        is_saved = False

        def saving(*inputs: torch.Tensor) -> Any:
            nonlocal is_saved
            is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
            if self._scratch and not is_saved and not is_capturing:
                if launch["source"] not in self._folders:
                    self._folders[launch["source"]] = Path(tempfile.mkdtemp(dir=self._scratch))
                folder, is_saved = self._folders[launch["source"]], True
                torch.save(launch | {"inputs": inputs}, folder / f"{len(list(folder.iterdir())):04}.pt")
            return call(*inputs)

        return saving
