"""Measure a rank's peak, for MFU on devices that have no published one."""

import os
import time

import torch

from flatstep.workloads.mesh import Mesh
from flatten.workers.cpu_peak import cpu_peak_tflops

_ROUNDS = 10
_REPEATS = 2


def measure_peak_tflops(mesh: Mesh, dtype: torch.dtype) -> float:
    """On a CPU that has a compiler, it is the rate of the cores' own units. Otherwise it is a large matmul's."""
    if mesh.device.type == "cuda":
        return _matmul_tflops(mesh, dtype, 8192)
    backends = torch.backends.mkldnn
    is_narrowed = dtype == torch.float32 and backends.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]
    name = "bfloat16" if is_narrowed else str(dtype).removeprefix("torch.")
    peak = cpu_peak_tflops(name, torch.get_num_threads(), int(os.environ["LOCAL_WORLD_SIZE"]))
    # Few CPUs multiply 16-bit floats natively, and the others take seconds over a large matrix.
    return peak or _matmul_tflops(mesh, dtype, 768 if dtype.itemsize >= 4 else 256)


def _matmul_tflops(mesh: Mesh, dtype: torch.dtype, size: int) -> float:
    """The best of a few rounds."""
    a, b = torch.rand(2, size, size, device=mesh.device).to(dtype)
    product, best_s = torch.empty_like(a), float("inf")
    device = torch.get_device_module(mesh.device)
    for _ in range(_ROUNDS):
        device.synchronize()
        start = time.perf_counter()
        for _ in range(_REPEATS):
            torch.mm(a, b, out=product)
        device.synchronize()
        best_s = min(best_s, time.perf_counter() - start)
    return float(f"{_REPEATS * 2 * size**3 / best_s / 1e12:.4g}")
