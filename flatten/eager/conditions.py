"""What a step's bits depend on besides its code and its inputs."""

import importlib.util
import os
from typing import Any

import torch

from flatten.kit.library import cpu_info

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
_VARIABLES = ("ATEN_CPU_CAPABILITY", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA")
_CUDA_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_DISABLE_NATIVE_JIT")


def fix_conditions(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(True)
    fill_empty_tensors(False)  # deterministic mode fills them, which costs time and changes no result


def adopt_conditions(recorded: dict[str, Any]) -> None:
    """In a worker: take over those that a script has chosen for itself."""
    backends: Any = torch.backends
    torch.set_default_dtype(getattr(torch, recorded["default_dtype"].removeprefix("torch.")))
    for name in _ATTENTION:
        getattr(backends.cuda, f"enable_{name}_sdp")(name in recorded["attention"])
    if "bf16_reduction" not in recorded:  # on a CPU
        backends.mkldnn.matmul.fp32_precision = recorded["matmul_precision"]
        return
    backends.cuda.matmul.fp32_precision = recorded["matmul_precision"]
    backends.cudnn.conv.fp32_precision = recorded["convolution_precision"]
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = recorded["bf16_reduction"]


def fill_empty_tensors(fill: bool) -> None:
    torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


def current_conditions(device: torch.device) -> dict[str, Any]:
    backends: Any = torch.backends
    conditions: dict[str, Any] = {
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_info("model name"),
        "cpu_capability": backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": str(torch.get_default_dtype()),
        "attention": [name for name in _ATTENTION if getattr(backends.cuda, f"{name}_sdp_enabled")()],
        "matmul_precision": backends.mkldnn.matmul.fp32_precision,
    }
    variables = list(_VARIABLES)
    if device.type == "cuda":
        conditions["matmul_precision"] = backends.cuda.matmul.fp32_precision
        conditions["convolution_precision"] = backends.cudnn.conv.fp32_precision
        conditions["bf16_reduction"] = backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        # Where the CuTe DSL is installed, torch 2.13 and later take another RMSNorm.
        if importlib.util.find_spec("cutlass"):
            conditions["cute_dsl"] = True
        nccl = (name for name in os.environ if name.startswith("NCCL_") and not name.startswith("NCCL_DEBUG"))
        variables += [*_CUDA_VARIABLES, *sorted(nccl)]
    return conditions | {name: os.environ[name] for name in variables if name in os.environ}
