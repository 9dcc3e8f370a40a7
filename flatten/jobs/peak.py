"""Measure a rank's matmul rate, for MFU on devices that have no published peak."""

import contextlib
import time
from collections.abc import Callable

import torch

from flatten import kit
from flatten.eager.mesh import Mesh
from flatten.kit.library import Library

_ROUNDS = 40  # a shared machine can be slow for half a second at a time
_REPEATS = 2


def measure_peak_tflops(mesh: Mesh, dtype: torch.dtype) -> float:
    """The best of a few rounds. All ranks work at once, so ranks that share cores each get their share."""
    on_gpu = mesh.device.type == "cuda"
    # Few CPUs multiply 16-bit floats natively, and the others take seconds over a large matrix.
    size = 8192 if on_gpu else 768 if dtype.itemsize >= 4 else 256
    a, b = torch.rand(2, size, size, device=mesh.device).to(dtype)
    product = torch.empty_like(a)
    ways: list[Callable[[], object]] = [lambda: torch.mm(a, b, out=product)]
    if not on_gpu and dtype == torch.float32:
        # torch's BLAS leaves some CPUs half idle, and a step that does not would have an MFU above 100%.
        own = f"multiply({{{size}, {size}, {size}, {{a, {size}, 1}}, {{b, {size}, 1}}, c, {size}}}, {{128}});"
        square = f"f32[{size}, {size}]"
        with contextlib.suppress(RuntimeError):  # there is no compiler
            library = Library(f'{kit.header()}extern "C" void peak(float* a, float* b, float* c) {{ {own} }}')
            kernel = library.kernel("peak", f"{square}, {square}, {square} ->")
            ways.append(lambda: kernel(a, b, product))
    best_s = float("inf")
    for turn in range(_ROUNDS):
        mesh.synchronize()
        start = time.perf_counter()
        for _ in range(_REPEATS):
            ways[turn % len(ways)]()
        mesh.synchronize()
        best_s = min(best_s, time.perf_counter() - start)
    return float(f"{_REPEATS * 2 * size**3 / best_s / 1e12:.4g}")
