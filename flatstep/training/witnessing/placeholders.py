"""Tensors that have a layout and no memory, and that can later become real tensors where they are."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from flatstep.errors import FlatstepError

_GETTERS = "shape ndim dtype device layout requires_grad is_cpu is_cuda is_meta is_mps is_xpu is_xla is_nested"
_GETTERS += " is_sparse is_quantized is_mkldnn itemsize nbytes"
_METHODS = "size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex is_signed"
_METHODS += " element_size get_device __len__"

QUERIES = frozenset(
    [
        *(getattr(Tensor, name).__get__ for name in _GETTERS.split()),
        *(getattr(Tensor, name) for name in _METHODS.split()),
        *(torch.numel, torch.is_floating_point, torch.is_complex, torch.result_type, torch.promote_types),
        *(torch.device, torch._C._nn._parse_to, torch._C._set_grad_enabled),
        *(torch.ops.profiler._record_function_enter_new, torch.ops.profiler._record_function_exit._RecordFunction),
    ]
)
"""The calls that compute nothing, and that a placeholder answers as its tensor would. No tape holds them."""

QUERIES_OF_INPUTS = frozenset(
    [Tensor.storage_offset, Tensor.data_ptr, Tensor.is_leaf.__get__, Tensor.grad.__get__]  # type: ignore[attr-defined,union-attr]
)
"""The same, for a tensor that was there before the model's call."""


class Misled(FlatstepError):
    """The model's Python has met something that eager would not have given it, so its call cannot be finished."""


class Placeholder(Tensor):
    """Stands for the result of a call that has not been made."""

    on_tape: str
    """Its name there."""
    misuses: ClassVar[list[str]] = []
    """Each time that one has reached code which no torch function leads to. That code may hide the error."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, _args: Any = (), _kwargs: Any = None) -> Any:
        cls.misuses.append(f"A script function, an extension or another thread calls {func} on a tensor of the model.")
        raise Misled(cls.misuses[-1])


def placeholder(name: str, description: tuple[Any, ...]) -> Placeholder:
    shape, strides, dtype, device, requires_grad = description
    made: Placeholder = Tensor._make_wrapper_subclass(
        Placeholder, shape, strides, dtype=dtype, device=device, requires_grad=requires_grad
    )
    made.on_tape = name
    return made


def become(held: Tensor, real: Tensor) -> None:
    """Every reference to `held` now leads to the tensor that `real` was. Do not use `real` again."""
    torch._C._swap_tensor_impl(held, real)
    held.__class__ = type(real)
    vars(held).pop("on_tape", None)


def asks_again_for_a_gradient(function: Any, args: Any, kwargs: Any) -> bool:
    """That does nothing, so a tape leaves it out. Some trainers add one more hook that does it at each step."""
    if function is not Tensor.requires_grad_ or any(x is not True for x in (*args[1:], *(kwargs or {}).values())):
        return False
    with torch._C.DisableTorchFunction():
        return bool(args[0].requires_grad)
