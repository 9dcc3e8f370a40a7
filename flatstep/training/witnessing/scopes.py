"""What a model's Python can do to later torch calls without making one, and how a witness still learns of it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _device
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C
_saved_tensor_hooks = _C._autograd._top_saved_tensors_default_hooks


def open_scopes(device: torch.device) -> tuple[Any, ...]:
    """Checkpoints, dispatch modes, inference mode, `torch.func`, default devices and streams. No tape has a new one."""
    return (
        _saved_tensor_hooks(True),
        _C._len_torch_dispatch_stack(),
        _C.is_inference_mode_enabled(),
        _C._are_functorch_transforms_active(),
        _device.CURRENT_DEVICE,
        device.type == "cuda" and _C._cuda_getCurrentStream(device.index),
    )


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def back_in(scopes: tuple[Any, ...], device: torch.device) -> Iterator[None]:
    """Leaves for a while the scopes that have been opened since `scopes` were the open ones."""
    with ExitStack() as stack:
        while (hooks := _saved_tensor_hooks(True)) is not None:
            _C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(_C._autograd._push_saved_tensors_default_hooks, *hooks)
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack())
        if _C.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if scopes[-2] != _device.CURRENT_DEVICE:
            stack.enter_context(_C.DisableTorchFunction())
        if stream := scopes[-1]:
            own = torch.cuda.Stream(stream_id=stream[0], device_index=stream[1], device_type=stream[2])
            stack.callback(torch.cuda.current_stream(device).wait_stream, own)
            stack.enter_context(torch.cuda.stream(own))
        yield


_listeners: dict[int, Callable[[str], None]] = {}
"""By thread."""
_lock = threading.Lock()


def is_being_watched() -> bool:
    return threading.get_ident() in _listeners


@contextmanager
def watching_for_detours(listener: Callable[[str], None]) -> Iterator[None]:
    """Tells `listener` before this thread applies a custom `autograd.Function`, or uses the CPU's generator.

    No torch function mode sees either. So two attributes of torch are replaced, but only while some thread is in here.
    """
    with _lock:
        if not _listeners:
            _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
            vars(torch.random)["default_generator"] = _WatchedGenerator()
        _listeners[threading.get_ident()] = listener
    try:
        yield
    finally:
        with _lock:
            del _listeners[threading.get_ident()]
            if not _listeners:
                del _SingleLevelFunction.apply  # type: ignore[attr-defined]
                vars(torch.random)["default_generator"] = torch.default_generator


def _tell(what: str) -> None:
    if listener := _listeners.get(threading.get_ident()):
        listener(what)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    _tell(f"applies the autograd Function {function.__name__}")
    return super(_SingleLevelFunction, function).apply(*args, **kwargs)


class _WatchedGenerator:
    def __getattr__(self, name: str) -> Any:
        _tell("reads or sets the random state, as a checkpoint does")
        return getattr(torch.default_generator, name)
