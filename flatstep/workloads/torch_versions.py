"""What differs between the versions of torch that flatstep runs on, from 2.11."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.fx import _symbolic_trace
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

# For differences that no attribute shows. What makes up for them on torch 2.11 holds on any version.
_BEFORE_2_13 = torch.__version__ < "2.13"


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


def outside_fx_tracing() -> AbstractContextManager[Any]:
    """Within this, a compiled function does not see that a tracer has called it."""
    if hasattr(_symbolic_trace, "_is_fx_tracing_context"):
        return _symbolic_trace._is_fx_tracing_context(False)  # type: ignore[no-any-return]
    return mock.patch.object(_symbolic_trace, "_is_fx_tracing_flag", False)


def shape_propagation_untraced() -> AbstractContextManager[Any]:
    """DTensor learns a result's shape by running the op on empty tensors, and torch 2.11 lets the tracer see that."""
    if not _BEFORE_2_13:
        return nullcontext()
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def untraced(*args: Any, **kwargs: Any) -> Any:
        with disable_proxy_modes_tracing():
            return propagate(*args, **kwargs)

    return mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", untraced)


def broadcasting_of_unknown_sizes() -> AbstractContextManager[Any]:
    """torch 2.11 asks whether a size that depends on the data is 1, even if all shapes are the same.

    Losses such as `mse_loss` broadcast. Tensors of one shape come back as they are, in eager too.
    """
    if not _BEFORE_2_13:
        return nullcontext()
    broadcast = torch.broadcast_tensors

    def unless_alike(*tensors: Any) -> Any:
        alike = all(
            isinstance(each, Tensor) and statically_known_true(sym_eq(each.shape, tensors[0].shape)) for each in tensors
        )
        return tensors if alike else broadcast(*tensors)

    return mock.patch.object(torch, "broadcast_tensors", unless_alike)


def rowwise_scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """a @ b on a CPU, from fp8 to bf16. The scales are [M, 1] and [1, N]."""
    if not _BEFORE_2_13:
        return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)
    # The kernel of torch 2.11 takes one scale for each factor. A row's scale is common to its sum, so it can follow.
    one = a_scale.new_ones(())
    return (torch._scaled_mm(a, b, one, one, out_dtype=torch.float32) * a_scale * b_scale).bfloat16()


def fsdp_parameter_groups(module: Any) -> list[Any]:
    """Of a module under `fully_shard`."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []
