"""What around a call can rule a flat one out, and what `attach` tells the user that it needs. It changes nothing."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from flatstep.files.cards import Card
from flatstep.files.manifest import Manifest, changed_conditions
from flatstep.files.target import Target
from flatstep.training.runtime.ledger import Eager
from flatstep.training.witnessing.scopes import is_being_watched, is_capturing
from flatstep.workloads.conditions import current_conditions
from flatstep.workloads.memory import overlap

_HARDWARE = ("device", "cpu_capability")
_ON_A_GPU = (
    "On a GPU, equal bits need torch.use_deterministic_algorithms(True) and CUBLAS_WORKSPACE_CONFIG=:4096:8, since "
    "without them eager does not repeat its own bits. They cost time, most of all in attention's backward pass; "
    "`flatstep compare --modes eager,eager-default` measures how much."
)
_WARNS_ONLY = (
    "On a GPU, equal bits need torch.use_deterministic_algorithms(True) without warn_only=True. With it, torch "
    "still takes kernels that do not repeat their own bits, such as cuDNN's attention."
)


def target_of(device: torch.device) -> Target:
    if device.type not in ("cpu", "cuda"):
        raise Eager(f"The model is on {device.type}, and flatstep runs on CPUs and on CUDA.")
    if device.type == "cpu":
        return Target("cpu")
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName.split(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
    return Target(Card(card.name, architecture).label)


def needs(device: torch.device) -> str:
    if device.type == "cuda":
        return _ON_A_GPU
    threads = torch.get_num_threads()
    return f"On a CPU, equal bits need no setting and cost nothing. Keep this kind of CPU and {threads} thread(s)."


def require_hardware(manifest: Manifest, device: torch.device) -> None:
    """Whether any other condition matters, such as the thread count, is left to the first check against eager."""
    recorded, found = (
        {key: each[key] for key in _HARDWARE} for each in (manifest.conditions, current_conditions(device))
    )
    if changes := changed_conditions(recorded, found):
        raise Eager(f"The file was proven on other hardware: {'; '.join(changes)}.")


def require_repeatable(device: torch.device) -> None:
    if device.type == "cuda":
        if not (torch.are_deterministic_algorithms_enabled() and os.environ.get("CUBLAS_WORKSPACE_CONFIG")):
            raise Eager(_ON_A_GPU)
        if torch.is_deterministic_algorithms_warn_only_enabled():
            raise Eager(_WARNS_ONLY)
        if device.index != torch.cuda.current_device():
            raise Eager(f"Rank files use the current GPU. Call torch.cuda.set_device({device.index}) first.")


def require_plain_autograd() -> None:
    """A rank file runs below autograd, where none of these would see it."""
    torch_c: Any = torch._C
    if is_being_watched():
        raise Eager("The call is made by another attached model.")
    if is_capturing():
        raise Eager("The call is being captured into a CUDA graph, whose replay would skip the guards.")
    if torch_c._autograd._top_saved_tensors_default_hooks(True) is not None:
        raise Eager("The call runs under hooks on saved tensors, as inside a checkpoint or with offloading.")
    if torch_c._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise Eager("The call runs under torch.func or forward-mode differentiation.")
    if torch_c._len_torch_dispatch_stack() or torch_c._get_tracing_state() or torch.is_anomaly_enabled():
        raise Eager("The call runs under a dispatch mode, a tracer or anomaly detection.")


def require_own_memory(written: list[str], weights: dict[str, Tensor], arguments: dict[str, Tensor]) -> None:
    """A file takes for granted that a write to one of its inputs shows in no other, and in no tensor's history."""
    for name in (name for name in written if name in arguments and arguments[name].requires_grad):
        raise Eager(f"The model writes to its argument `{name}`, which requires a gradient.")
    inputs = weights | arguments
    if written and overlap([inputs.pop(name) for name in written if name in inputs], inputs.values()):
        raise Eager("The model writes to a tensor that shares its memory with another weight or argument.")


def require_no_data_parallel_group(groups: list[Any]) -> None:
    """One of DDP's ranks may call the model alone, as for validation, and would then wait for the others' votes."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    if ddp and dist.get_process_group_ranks(ddp.process_group) in map(dist.get_process_group_ranks, groups):
        raise Eager("The model makes collectives over the ranks of its DDP, as SyncBatchNorm does.")


def is_ordering_buckets() -> bool:
    """DDP packs gradients in the order in which its first backward pass gives them, and the packing decides bits."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or ddp._has_rebuilt_buckets:
        return False
    return bool(ddp.static_graph or (ddp.require_backward_grad_sync and not ddp.find_unused_parameters))
