"""The settings of torch that may change which kernels or ops a call runs.

They are read for every torch call of a model, so the functions here are those of torch's C++.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_C: Any = torch._C

Settings = Sequence[Any]
"""The value of each setting, in the order of `NAMES`."""


def _for(getter: Any, setter: Any, *subject: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getter, *subject), partial(setter, *subject)


_OF_KERNELS = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (_C._get_deterministic_algorithms, _C._set_deterministic_algorithms),
    "flash attention": (_C._get_flash_sdp_enabled, _C._set_sdp_use_flash),
    "efficient attention": (_C._get_mem_efficient_sdp_enabled, _C._set_sdp_use_mem_efficient),
    "cuDNN attention": (_C._get_cudnn_sdp_enabled, _C._set_sdp_use_cudnn),
    "math attention": (_C._get_math_sdp_enabled, _C._set_sdp_use_math),
    "oneDNN": (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    "cuDNN": (_C._get_cudnn_enabled, _C._set_cudnn_enabled),
    **{
        f"{backend} {op} precision": _for(_C._get_fp32_precision_getter, _C._set_fp32_precision_setter, backend, op)
        for backend, op in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    },
}
_ALL = _OF_KERNELS | {
    "gradients": (torch.is_grad_enabled, _C._set_grad_enabled),
    **{f"{x} autocast": _for(torch.is_autocast_enabled, torch.set_autocast_enabled, x) for x in ("cpu", "cuda")},
    **{f"{x} autocast dtype": _for(torch.get_autocast_dtype, torch.set_autocast_dtype, x) for x in ("cpu", "cuda")},
}
NAMES = tuple(_ALL)
_GETTERS = [getter for getter, _ in _ALL.values()]


def all_settings() -> Settings:
    return tuple(map(operator.call, _GETTERS))


def put_in_force(wanted: Settings) -> None:
    for (getter, setter), value in zip(_ALL.values(), wanted, strict=True):
        if getter() != value:
            setter(value)


@contextmanager
def settings_in_force(wanted: Settings) -> Iterator[None]:
    """Whatever is set within this, the present settings are back afterwards."""
    before = all_settings()
    put_in_force(wanted)
    try:
        yield
    finally:
        put_in_force(before)


def kernel_settings() -> tuple[Any, ...]:
    """Those under which a check against eager counts, with the modes and hooks that are active."""
    return (
        *(getter() for getter in _GETTERS[: len(_OF_KERNELS)]),
        _C._len_torch_function_stack(),
        _C._len_torch_dispatch_stack(),
        _C._autograd._top_saved_tensors_default_hooks(True) is None,
    )
