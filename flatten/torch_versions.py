"""What differs between the versions of torch that flatstep runs on, from 2.11."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist


def collective_names() -> dict[str, str]:
    """What a rank file calls for fsdp. torch 2.13 renamed both, and deprecated the old names."""
    if hasattr(dist, "all_gather_single"):
        return {"all_gather": "all_gather_single", "reduce_scatter": "reduce_scatter_single"}
    return {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}


def checkpointing_as_in_eager() -> AbstractContextManager[Any]:
    """Without this, selective checkpointing sees the tracer and saves everything."""
    if hasattr(torch.compiler, "_non_strict_tracing_context"):
        return torch.compiler._non_strict_tracing_context()
    return mock.patch("torch.utils.checkpoint._is_compiling", lambda *_: False)


def fsdp_parameter_groups(module: Any) -> list[Any]:
    """Of a module under `fully_shard`."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []
