"""Build the kit's C++ so that `watch.cpp` checks its every load and store, and name the line of a fault."""

import ctypes
import math
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch

from bench.faults import FAULT_STATUS, position, tensor_of
from bench.worker.safety.fences import Fence, Fences
from bench.worker.safety.lines import Lines
from flatten.kit.library import cached, cpu_info, find_compiler

_RUNTIME = Path(__file__).with_name("watch.cpp")
_RUNTIME_FLAGS = "-std=c++17 -O3 -march=native -shared -fPIC"
_WATCHED_FLAGS = "-O1 -gdwarf-4 -g1 -U_FORTIFY_SOURCE -fsanitize=thread,bounds -w"
_POISON_LOCALS = "-ftrivial-auto-var-init=pattern"

# The kit lies beside the rank files and may be an older one, so these are edits of its text and not options in it.
KIT_EDITS = {
    # Each Scratch is new, so that it has its own size and nothing left in it.
    "if (block.bytes < bytes) {": "{",
    # BLAS gives the same bits, and its three matrices are checked whole, which is far quicker.
    "void matmul(const Product& p) {": "void matmul(const Product& p) { return blas(p);",
}

_Address = ctypes.c_size_t
_Report = ctypes.CFUNCTYPE(
    None, ctypes.c_int, _Address, _Address, ctypes.c_long, ctypes.POINTER(_Address), ctypes.c_int
)


class Fault(IntEnum):
    """As `watch.cpp` numbers them."""

    READ_OUTSIDE, WRITE_OUTSIDE, UNWRITTEN, RACE, BAD_INDEX, BAD_ADDRESS = range(6)


_FINDINGS = {
    Fault.READ_OUTSIDE: "A kernel reads {place}.",
    Fault.WRITE_OUTSIDE: "A kernel writes {place}.",
    Fault.UNWRITTEN: "A kernel reads memory that nothing has written, {place}.",
    Fault.RACE: "Two threads race: both use the same memory, and one of them writes it, {place}.",
    Fault.BAD_INDEX: "A kernel indexes an array outside its bounds.",
    Fault.BAD_ADDRESS: "Native code uses a bad address, {place}.",
}


class _LoadedFile(ctypes.Structure):
    _fields_ = (("path", ctypes.c_char_p), ("base", _Address), ("symbol", _Address * 2))


class Watch:
    """Ends the process at a kernel's first fault, with `FAULT_STATUS` and the finding as its last output."""

    def __init__(self, fences: Fences, lines: Lines) -> None:
        self._fences, self._lines = fences, lines
        self._sources: dict[str, str] = {}
        self._builds: list[tuple[str, str, str]] = []
        self._runtime: ctypes.CDLL | None = None
        self._callback = _Report(self._report)

    def take_over(self, kit: dict[str, Any]) -> None:
        """From now on the kit whose globals are `kit` builds watched libraries."""

        def build(source: str) -> Path:
            text = '#line 1 "source"\n' + kit["with_header"](source)
            for old, new in KIT_EDITS.items():
                text = text.replace(old, new)
            self._start()
            library = _build(text, kit["FLAGS"])
            self._sources[str(library)] = source
            self._builds.append((source, text, kit["FLAGS"]))
            return library

        kit["build"], kit["SMALLEST_KEPT"] = build, math.inf  # a tensor in kept memory would have no fences

    def unwritten_locals(self) -> list[str]:
        """The lines at which the compiler suspects a read of a local variable that was never written."""
        found = []
        for source, text, flags in self._builds:
            warnings = _compile(text, *flags.split(), "-O1", "-Wall", "-S", "-o", os.devnull)
            lines = re.findall(r"^source:(\d+):\d+: warning: .*uninitialized\]$", warnings, re.M)
            found += [self._lines.quote_source(source, int(line)) for line in dict.fromkeys(lines)]
        return found

    def add(self, fence: Fence) -> None:
        assert self._runtime
        start, guard = fence.whole.data_ptr(), fence.guard_bytes
        bounds = (start - guard, start + fence.begin, start + fence.end, start + len(fence.whole) + guard)
        self._runtime.watch_tensor(*map(_Address, bounds), fence.poison.unwritten * 0x10001)

    def remove(self, fence: Fence) -> None:
        assert self._runtime
        self._runtime.forget_tensor(_Address(fence.whole.data_ptr() + fence.begin))

    def _start(self) -> None:
        if self._runtime:
            return
        text = _RUNTIME.read_text("utf-8")

        def make(path: Path) -> None:
            _compile(text, *_RUNTIME_FLAGS.split(), "-o", str(path))

        key = [text, _RUNTIME_FLAGS, *_compiler(), cpu_info("flags", "Features")]
        library = cached(key, ".watch", make)
        self._runtime = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        self._runtime.start_watching(self._callback, torch.get_num_threads())
        if self._fences.has_guard_pages:  # or the tensors are on a GPU
            self._fences.listener = self
            for fence in self._fences.live:
                self.add(fence)

    def _report(self, fault: int, address: int, buffer: int, nbytes: int, frames: Any, count: int) -> None:
        owners = (each for each in self._fences.live if each.whole.data_ptr() + each.begin == buffer)
        what = next((tensor_of(fence.origin) for fence in owners), "a Scratch or other memory of the kernel's own")
        place = position(address - buffer, nbytes, what) if buffer else "outside all tensors"
        where = [f"At {line}" for line in dict.fromkeys(self._source_lines(frames[:count]))][:2]
        if caller := self._lines.running(sys._current_frames()[threading.main_thread().ident or 0]):
            where.append(f"{'Called from' if where else 'At'} {self._lines.quote(caller)}")
        finding = "\n".join([_FINDINGS[Fault(fault)].format(place=place), *where])
        os.write(2, f"\n\n\n\n\n{finding}\n".encode())  # the controller gets the last five lines
        os._exit(FAULT_STATUS)

    def _source_lines(self, frames: list[int]) -> Iterator[str]:
        """Innermost first, and without the kit's own."""
        for address in frames:
            loaded = _LoadedFile()
            ctypes.CDLL(None).dladdr(_Address(address), ctypes.byref(loaded))
            if source := self._sources.get(path := os.fsdecode(loaded.path or b"")):
                command = ["addr2line", "--inlines", "--basenames", "-e", path, hex(address - loaded.base - 1)]
                found = subprocess.run(command, capture_output=True, text=True).stdout
                for line in re.findall(r"^source:([1-9]\d*)", found, re.M):
                    yield self._lines.quote_source(source, int(line))


def _build(text: str, kit_flags: str) -> Path:
    flags = [*kit_flags.split(), *_WATCHED_FLAGS.split()]
    with suppress(RuntimeError):  # g++ has it from version 12
        _compile("", _POISON_LOCALS, "-fsyntax-only")
        flags.append(_POISON_LOCALS)
    wraps = [f"-Wl,--wrap={name}" for name in dict.fromkeys(re.findall(r"__wrap_(\w+)\(", _RUNTIME.read_text("utf-8")))]

    def make(path: Path) -> None:
        # In two steps, or the compiler would link its own sanitizers in.
        with tempfile.TemporaryDirectory() as folder:
            _compile(text, *flags, "-c", "-o", compiled := f"{folder}/kernels.o")
            _run([*_compiler(), "-shared", compiled, *wraps, "-Wl,-Bsymbolic", "-o", str(path)])

    return cached([text, *flags, *wraps, *_compiler(), cpu_info("flags", "Features")], ".watched", make)


def _compiler() -> list[str]:
    if not (compiler := find_compiler()):
        raise RuntimeError("This rank file has C++ kernels and there is no compiler. Set CXX.")
    return compiler


def _compile(text: str, *flags: str) -> str:
    """Returns the warnings."""
    return _run([*_compiler(), *flags, "-x", "c++", "-"], text)


def _run(command: list[str], text: str = "") -> str:
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"The C++ compiler failed on the build that checks memory:\n{result.stderr[:4000]}")
    return result.stderr
