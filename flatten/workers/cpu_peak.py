"""The highest rate at which this CPU can multiply and add. It needs no torch, so the controller can ask too.

A matmul is no measure of that: its rate depends on the library and the size, so another kernel can beat it. A loop of
fused multiply-adds that never leaves the registers cannot be beaten.
"""

import ctypes
import functools
import os
import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from flatten.kit.library import cached, cpu_info, find_compiler

_FLAGS = "-O2 -march=native -ffp-contract=fast -shared -fPIC -x c++"
_SOURCE = """
#if defined(__AVX512F__)
const int lanes = 16, chains = 24;
#elif defined(__x86_64__)
const int lanes = 8, chains = 12;
#else
const int lanes = 4, chains = 24;
#endif
typedef float Vector __attribute__((vector_size(4 * lanes)));
volatile float start = 0.5f, sink;

// Returns its FLOPs. There are enough independent chains to keep every unit busy.
extern "C" long burst() {
    const long rounds = 1 << 16;
    Vector factor = Vector{} + start, term = Vector{} + start, sums[chains], total = {};
    for (int n = 0; n < chains; n++) sums[n] = term * float(n);
    for (long round = 0; round < rounds; round++) {
        #pragma GCC unroll 24
        for (int n = 0; n < chains; n++) sums[n] = sums[n] * factor + term;
    }
    for (int n = 0; n < chains; n++) total += sums[n];
    for (int lane = 0; lane < lanes; lane++) sink = total[lane];
    return 2 * lanes * chains * rounds;
}
"""
_BURSTS = 200
_NEW_RECORD = 1.03

# How many times float32's multiply-adds a core makes in a cycle, by the CPU flag of the instructions that do so.
_FASTER_UNITS = {
    "bfloat16": {"amx_bf16": 16, "avx512_bf16": 2, "bf16": 4},
    "float16": {"amx_fp16": 16, "avx512_fp16": 2, "asimdhp": 2},
}


def cpu_peak_tflops(dtype: str, threads: int, ranks: int) -> float | None:
    """The peak of one of this machine's `ranks`, which share its cores. None if there is no compiler."""
    if not (core_flops := _core_flops()):
        return None
    allowed = len(os.sched_getaffinity(0))
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)  # a core's hardware threads share its units
    factor = dtype_factor(dtype, cpu_info("flags", "Features").split())
    return float(f"{core_flops * factor * min(threads, cores / ranks) / 1e12:.4g}")


def dtype_factor(dtype: str, cpu_flags: Collection[str]) -> float:
    """The dtype's peak over that of float32. Without instructions of its own, it is computed in float32."""
    if dtype == "float64":
        return 0.5
    return max((factor for flag, factor in _FASTER_UNITS.get(dtype, {}).items() if flag in cpu_flags), default=1)


@functools.cache
def _core_flops() -> float | None:
    """One core's float32 FLOPs a second: the machine's record, which only a clearly higher rate replaces.

    So all commands divide by the same figure, and one that was taken while the core was shared does not last.
    """
    if not (compiler := find_compiler()):
        return None

    def make(path: Path) -> None:
        command = [*compiler, *_FLAGS.split(), "-", "-o", str(path)]
        subprocess.run(command, input=_SOURCE, text=True, capture_output=True, check=True)

    try:
        library = cached(
            [_SOURCE, *compiler, _FLAGS, cpu_info("model name"), cpu_info("flags", "Features")], ".so", make
        )
        rate, record = _best_rate(library), library.with_suffix(".peak")
        with suppress(FileNotFoundError, ValueError):  # there is none, or another rank is just writing it
            if rate < _NEW_RECORD * (known := float(record.read_text())):
                return known
        record.write_text(repr(rate))
    except (OSError, subprocess.CalledProcessError):
        return None
    return rate


def _best_rate(library: Path) -> float:
    """A burst is shorter than a time slice, so even on a busy machine most of them run undisturbed."""
    burst = ctypes.CDLL(str(library)).burst
    burst.restype, best = ctypes.c_long, 0.0
    for _ in range(_BURSTS):
        start = time.perf_counter()
        best = max(best, burst() / (time.perf_counter() - start))
    return best
