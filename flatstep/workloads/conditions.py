"""What a step's bits depend on besides its code and its inputs."""

import importlib.util
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.nn import attention

from flatstep.errors import FlatstepError

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
_VARIABLES = ("ATEN_CPU_CAPABILITY", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA")
_CUDA_VARIABLES = ("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "TORCH_DISABLE_NATIVE_JIT")

_OLDER_PRECISIONS = {"tf32": "high", "bf16": "medium"}
_CPUS = Path("/proc/cpuinfo")

_Result = TypeVar("_Result")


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
    if "flash_attention" in recorded:
        _activate_flash_attention(recorded["flash_attention"])
    # The older setters come first. After the newer ones alone, torch's older getters raise.
    precision, on_gpu = recorded["matmul_precision"], "bf16_reduction" in recorded
    if precision in _OLDER_PRECISIONS:
        torch.set_float32_matmul_precision(_OLDER_PRECISIONS[precision])
    (backends.cuda if on_gpu else backends.mkldnn).matmul.fp32_precision = precision
    if not on_gpu:
        return
    backends.cudnn.allow_tf32 = recorded["convolution_precision"] == "tf32"
    backends.cudnn.conv.fp32_precision = recorded["convolution_precision"]
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction = recorded["bf16_reduction"]


def _activate_flash_attention(name: str) -> None:
    try:
        attention.activate_flash_attention_impl(name)
    except (ImportError, RuntimeError, ValueError) as error:
        raise FlatstepError(
            f"The script has activated the flash attention {name}, and the workers cannot: {error}\n"
            "Install it for this Python. Register one of your own in a module that defines a class of the model."
        ) from None


def fill_empty_tensors(fill: bool) -> None:
    torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


def without_filling(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call a rank file as it was proven. Deterministic mode would first fill each kernel's outputs with NaN."""
    if not (torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory()):
        return function(*arguments)
    fill_empty_tensors(False)
    try:
        return function(*arguments)
    finally:
        fill_empty_tensors(True)


def _processor() -> str:
    """Arm's have no name, only numbers for their maker and their design."""
    facts = dict(reversed(re.findall(r"^(model name|CPU implementer|CPU part)\s*: *(.*)", _CPUS.read_text(), re.M)))
    return str(facts.pop("model name", "").strip() or " ".join([platform.machine(), *sorted(facts.values())]))


def current_conditions(device: torch.device) -> dict[str, Any]:
    backends: Any = torch.backends
    conditions: dict[str, Any] = {
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "cpu_capability": backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "default_dtype": str(torch.get_default_dtype()),
        "attention": [name for name in _ATTENTION if getattr(backends.cuda, f"{name}_sdp_enabled")()],
        "matmul_precision": backends.mkldnn.matmul.fp32_precision,
    }
    # Each of these two is left out where it has its default, so that conditions without it still compare equal.
    if conditions["deterministic"] and torch.is_deterministic_algorithms_warn_only_enabled():
        conditions["deterministic_warn_only"] = True
    if implementation := attention.current_flash_attention_impl():
        conditions["flash_attention"] = implementation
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
