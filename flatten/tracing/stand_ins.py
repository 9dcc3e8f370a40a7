"""The tensors that a step is traced on."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from flatten.ir.trace import Basis


class StandIns:
    """Gives a real or a fake tensor for each of the step's inputs."""

    def __init__(self, basis: Basis, device: torch.device) -> None:
        self._basis, self._device = basis, device
        shapes = ShapeEnv() if basis == "symbolic" else None
        self._fakes = _Fakes(allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True)

    def of(self, tensor: Tensor, *, is_parameter: bool = False, dtype: str | None = None) -> Tensor:
        cast = getattr(torch, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
        if not (tensor.is_meta or self._basis == "symbolic" or (self._basis == "weightless" and is_parameter)):
            return tensor.detach().to(self._device, cast, copy=not is_parameter)
        with self._fakes:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=cast, device=self._device)


class _Fakes(FakeTensorMode):
    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten._grouped_mm.default or args[0].dtype == torch.bfloat16:
            return super().dispatch(func, types, args, kwargs or {})
        # The real kernel takes other dtypes too, and the fake one does not.
        a, b, offsets = (*args, kwargs.get("offs"))[:3]
        groups = offsets.shape[:1] if a.dim() == b.dim() == 2 else a.shape[:1] if a.dim() == b.dim() else ()
        with self:
            return torch.empty(*groups, a.shape[-2], b.shape[-1], dtype=a.dtype, device=a.device)
