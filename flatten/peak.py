"""Measure a rank's matmul rate, for MFU on devices that have no published peak."""

import time

import torch

from flatten.mesh import Mesh

_ROUNDS = 40  # a shared machine can be slow for half a second at a time


def measure_peak_tflops(mesh: Mesh, dtype: torch.dtype) -> float:
    """The best of a few rounds. All ranks work at once, so ranks that share cores each get their share."""
    on_gpu = mesh.device.type == "cuda"
    # Few CPUs multiply 16-bit floats natively, and the others take seconds over a large matrix.
    size = 8192 if on_gpu else 768 if dtype.itemsize >= 4 else 256
    a, b = torch.rand(2, size, size, device=mesh.device).to(dtype)
    product, repeats, best_s = torch.empty_like(a), 2, float("inf")
    for _ in range(_ROUNDS):
        mesh.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            torch.mm(a, b, out=product)
        mesh.synchronize()
        best_s = min(best_s, time.perf_counter() - start)
    return float(f"{repeats * 2 * size**3 / best_s / 1e12:.4g}")
