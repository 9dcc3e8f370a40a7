"""A grouped matmul, forward and backward, in each recipe.

`x` is [M, K], `w` is [G, N, K] and the result is [M, N]. Group g has the rows of `x` up to `ends[g]`, and their
count is a multiple of `ALIGNMENT`. The CUDA branches have not run on hardware.
"""

from typing import Any

import torch
from torch import Tensor

from flatstep.workloads.torch_versions import rowwise_scaled_mm

ALIGNMENT = 16

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max


def grouped_mm(x: Tensor, w: Tensor, ends: Tensor, recipe: str) -> Tensor:
    if recipe == "fp8_rowwise":
        result: Tensor = _Fp8Rowwise.apply(x, w, ends)
        return result
    return torch._grouped_mm(x, w.transpose(1, 2), ends)


class _Fp8Rowwise(torch.autograd.Function):
    """All three products are in e4m3, with a scale for each row of the left factor and each column of the right."""

    @staticmethod
    def forward(context: Any, x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(x, w, ends)
        return _times_weights(x, w, ends)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, w, ends = context.saved_tensors
        return _times_weights(grad, w.transpose(1, 2), ends), _weight_gradient(grad, x, ends), None


def _scale(amax: Tensor) -> Tensor:
    return amax.clamp(min=1e-12) / _LARGEST


def _to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """With its last dimension dense, as the kernels want the one that is summed over."""
    return (x.float() / scale).clamp(-_LARGEST, _LARGEST).to(_FP8, memory_format=torch.contiguous_format)


def _by_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = _scale(x.abs().amax(-1).float())
    return _to_fp8(x, scale.unsqueeze(-1)), scale.contiguous()


def _sizes(ends: Tensor) -> list[int]:
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


def _scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """a @ b.T, of one group."""
    return rowwise_scaled_mm(a, b.t(), a_scale.unsqueeze(1), b_scale.unsqueeze(0))


def _times_weights(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    (a, a_scale), (b, b_scale) = _by_rows(x), _by_rows(w)
    if x.is_cuda:
        return torch._scaled_grouped_mm(a, b.transpose(1, 2), a_scale, b_scale, ends, out_dtype=torch.bfloat16)
    sizes = _sizes(ends)
    return torch.cat(list(map(_scaled_mm, a.split(sizes), b.unbind(), a_scale.split(sizes), b_scale.unbind())))


def _weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """Here the sum runs over a group's rows, so each group has its own scale for each column."""
    if not x.is_cuda:
        sizes = _sizes(ends)
        left, right = ([_by_rows(part.t()) for part in each.split(sizes)] for each in (grad, x))
        return torch.stack([_scaled_mm(a, b, s, t) for (a, s), (b, t) in zip(left, right, strict=True)])
    (a, a_scale), (b, b_scale) = by_group_columns(grad, ends), by_group_columns(x, ends)
    return torch._scaled_grouped_mm(a, b.t(), a_scale.flatten(), b_scale.flatten(), ends, out_dtype=torch.bfloat16)


def by_group_columns(x: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """x.T in fp8, and its scales as [G, columns]. The host never learns the groups' sizes."""
    group = torch.searchsorted(ends, torch.arange(len(x), dtype=ends.dtype, device=x.device), right=True)
    amax = x.new_zeros(len(ends), x.shape[1]).scatter_reduce_(0, group.unsqueeze(1).expand_as(x), x.abs(), "amax")
    scale = _scale(amax.float())
    return _to_fp8(x.t(), scale[group].t()), scale
