"""Build C++ source into a library, and call its kernels on tensors.

A copy of this file lies beside the rank files, so it imports only torch and the standard library.

    library = Library('extern "C" void twice(const float* x, float* y) { ... }')
    vector = (torch.float32, (64,), (1,))  # dtype, shape, strides
    twice = library.kernel("twice", inputs=[vector], outputs=[vector])
    y = twice(x)
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

# Nothing here may change a result: no contraction to FMA, no reassociation, no flush to zero.
FLAGS = "-std=c++17 -O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -shared -fPIC"

Layout = tuple[Any, tuple[int, ...], tuple[int, ...]]


def find_compiler() -> list[str] | None:
    """The command in CXX, or the first usual compiler on PATH."""
    for command in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        if shutil.which(shlex.split(command)[0]):
            return shlex.split(command)
    return None


@functools.cache
def cpu_info(*keys: str) -> str:
    """The first processor's value for the first of `keys` that the system reports."""
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return platform.machine()


def build(source: str) -> Path:
    """The shared library for `source`. Of several ranks that ask at once, one builds and the rest wait."""
    # -march=native ties a binary to this CPU, and machines may share the cache.
    key = "\0".join([source, FLAGS, cpu_info("flags", "Features")])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flatstep")
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    library = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            compiler = find_compiler()
            if compiler is None:
                raise RuntimeError("This rank file has C++ kernels and there is no compiler. Set CXX.")
            partial = library.with_suffix(".partial")
            command = [*compiler, *FLAGS.split(), "-x", "c++", "-", "-o", str(partial)]
            result = subprocess.run(command, input=source, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"The C++ compiler failed:\n{result.stderr[:4000]}")
            partial.replace(library)
    return library


class Library:
    def __init__(self, source: str) -> None:
        self.cdll = ctypes.CDLL(str(build(source)))

    def kernel(self, name: str, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Callable[..., Any]:
        """Wrap `void name(input pointers..., output pointers...)` as a function of the input tensors.

        It checks each input's layout, and returns new tensors: one, or a tuple of several.
        """
        import torch

        function = self.cdll[name]
        function.argtypes = [ctypes.c_void_p] * (len(inputs) + len(outputs))
        function.restype = None
        expected = [(dtype, tuple(shape), tuple(strides)) for dtype, shape, strides in inputs]

        def refuse(*tensors: Any) -> None:
            found = [(x.dtype, tuple(x.shape), x.stride(), x.device.type) for x in tensors]
            raise ValueError(f"{name} takes CPU tensors of (dtype, shape, strides) {expected}, not {found}")

        # Written out for this kernel: on small tensors, loops over the arguments cost more than the kernel.
        xs, ys = [f"x{n}" for n in range(len(inputs))], [f"y{n}" for n in range(len(outputs))]
        checks = [
            f"{x}.stride() == {strides} and {x}.shape == {shape} and {x}.dtype is {dtype} and {x}.is_cpu"
            for x, (dtype, shape, strides) in zip(xs, expected, strict=True)
        ]
        lines = [f"def call({', '.join(xs)}):", f"if not ({' and '.join(checks) or True}): refuse({', '.join(xs)})"]
        for y, (dtype, shape, strides) in zip(ys, outputs, strict=True):
            lines.append(f"{y} = empty({tuple(shape)}, {tuple(strides)}, dtype={dtype}, device=cpu)")
        lines += [f"function({', '.join(f'{each}.data_ptr()' for each in xs + ys)})", f"return {', '.join(ys)}"]
        scope: dict[str, Any] = {"torch": torch, "function": function, "refuse": refuse, "cpu": torch.device("cpu")}
        scope["empty"] = torch.empty_strided
        exec(compile("\n    ".join(lines), f"<kernel {name}>", "exec"), scope)
        call: Callable[..., Any] = scope["call"]
        return call
