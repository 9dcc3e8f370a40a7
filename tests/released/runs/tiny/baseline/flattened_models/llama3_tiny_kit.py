"""Build C++ source into a library, and call its kernels on tensors.

A copy of this file lies beside the rank files, so it imports only torch and the standard library.
The source may start with `#include "kit.h"`, which is the header of the same name as this file.

    library = Library('extern "C" void twice(const float* x, float* y) { ... }')
    twice = library.kernel("twice", "f32[4, 8] strides [1, 4] -> f32[4, 8]")
    y = twice(x)
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Nothing here may change a result: no contraction to FMA, no reassociation, no flush to zero.
FLAGS = "-std=c++17 -O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -shared -fPIC"
FLAGS += " -mprefer-vector-width=512" * (platform.machine() == "x86_64")
FLAGS += " -mno-avx512f" * (os.environ.get("ATEN_CPU_CAPABILITY") == "avx2")  # vectors must be as wide as ATen's
INCLUDE = '#include "kit.h"'

Layout = tuple[Any, tuple[int, ...], tuple[int, ...]]
_LAYOUT = re.compile(r"\s*(\w+)\[([\d, ]*)\](?: strides \[([\d, ]*)\])?\s*(?:,|$)")
_DTYPES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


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
    if INCLUDE in source:
        above, _, below = source.partition(INCLUDE)
        header, line = Path(__file__).with_suffix(".h").read_text("utf-8"), above.count("\n") + 1
        source = f'{above}#line 1 "kit.h"\n{header}\n#line {line} "source"\n{below}'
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


def parse_layouts(text: str) -> list[Layout]:
    """`f32[4, 8], i64[2, 3] strides [1, 2]` as each tensor's dtype, shape and strides."""
    import torch

    if _LAYOUT.sub("", text).strip():
        raise ValueError(f"Write layouts as in 'f32[4, 8], i64[2, 3] strides [1, 2]', not {text!r}")
    layouts = []
    for found in _LAYOUT.finditer(text):
        dtype = getattr(torch, re.sub(r"^(b?f|i|u)(?=\d)", lambda short: _DTYPES[short[0]], found[1]))
        shape, strides = (tuple(map(int, re.findall(r"\d+", numbers or ""))) for numbers in found.groups()[1:])
        layouts.append((dtype, shape, strides or torch.empty(shape, device="meta").stride()))
    return layouts


class Library:
    def __init__(self, source: str) -> None:
        self.cdll = ctypes.CDLL(str(build(source)))

    def kernel(self, name: str, signature: str) -> Callable[..., Any]:
        """Wrap `void name(input pointers..., output pointers...)` as a function of the input tensors.

        `signature` is `input layouts -> output layouts`. The function checks each input's layout, and
        returns new tensors: one, or a tuple of several.
        """
        import torch

        takes, _, gives = signature.partition("->")
        inputs, outputs = parse_layouts(takes), parse_layouts(gives)
        function = self.cdll[name]
        function.argtypes = [ctypes.c_void_p] * (len(inputs) + len(outputs))
        function.restype = None

        def refuse(*tensors: Any) -> None:
            for number, (x, layout) in enumerate(zip(tensors, inputs, strict=True)):
                if (found := (x.dtype, tuple(x.shape), x.stride())) != layout or not x.is_cpu:
                    raise ValueError(f"Input {number} of {name} is {found} on {x.device}, not {layout} on cpu")

        # Written out for this kernel: on small tensors, loops over the arguments cost more than the kernel.
        xs, ys = [f"x{n}" for n in range(len(inputs))], [f"y{n}" for n in range(len(outputs))]
        checks = [
            f"{x}.stride() == {strides} and {x}.shape == {shape} and {x}.dtype is {dtype} and {x}.is_cpu"
            for x, (dtype, shape, strides) in zip(xs, inputs, strict=True)
        ]
        lines = [f"def call({', '.join(xs)}):", f"if not ({' and '.join(checks) or True}): refuse({', '.join(xs)})"]
        for y, (dtype, shape, strides) in zip(ys, outputs, strict=True):
            lines.append(f"{y} = empty({shape}, {strides}, dtype={dtype}, device=cpu)")
        lines.append(f"pointers = [{', '.join(f'{each}.data_ptr()' for each in xs + ys)}]")
        lines.append(f"function(*pointers); return {', '.join(ys)}")
        scope: dict[str, Any] = {"torch": torch, "function": function, "refuse": refuse, "cpu": torch.device("cpu")}
        scope["empty"] = torch.empty_strided
        exec(compile("\n    ".join(lines), f"<kernel {name}>", "exec"), scope)
        call: Callable[..., Any] = scope["call"]
        return call
