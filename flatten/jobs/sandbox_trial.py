"""The job that shows whether a workload does the same inside the sandbox as outside. It loads no rank file."""

import subprocess
import tempfile
from pathlib import Path

from flatten.jobs.sampler import Sampler
from flatten.kit.library import find_compiler


class SandboxTrial(Sampler):
    """Steps eagerly, and tries the compiler."""

    def has_compiler(self) -> bool:
        if not (compiler := find_compiler()):
            return False
        with tempfile.TemporaryDirectory() as folder:
            command = [*compiler, "-shared", "-x", "c++", "-", "-o", str(Path(folder, "empty.so"))]
            return not subprocess.run(command, input=b"#include <cstddef>", capture_output=True).returncode
