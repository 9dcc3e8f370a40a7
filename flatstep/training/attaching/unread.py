"""Outputs that a flat call has not computed, such as the logits beside a loss. Each is computed if it is ever read."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.utils._pytree import tree_map_only

from flatstep.training.runtime.ledger import Eager
from flatstep.training.witnessing.placeholders import QUERIES, become

Tensors = dict[str, Tensor]


class Repeatable(Protocol):
    """The call that has left the outputs out."""

    def outputs_in_full(self, is_read: bool) -> Tensors:
        """Make the forward half again, with all rows. If it cannot, it raises `Eager` unless one `is_read`."""

    def keep_weights(self, most_bytes: int) -> bool:
        """Copy the weights that training will change, unless they are larger than this."""

    def hand_out(self, outputs: Mapping[str, Tensor]) -> None:
        """Take note of these outputs, which the script now holds."""


class LateOutputs:
    """Those of one call. It lives for as long as the script holds one of them."""

    _unsettled: ClassVar["weakref.WeakSet[LateOutputs]"] = weakref.WeakSet()

    def __init__(self, call: Repeatable, tied: Tensors, held: Tensors) -> None:
        """The `tied` tensors have the outputs' place in autograd's graph, and no memory. `held` are placeholders."""
        self._call: Repeatable | None = call
        self._tied, self._held = tied, {name: weakref.ref(output) for name, output in held.items()}
        self._nbytes = sum(output.nbytes for output in held.values())
        for name, output in held.items():
            become(output, _StandIn.apply(tied[name], output.stride()))
            vars(output).update(late=self, on_call=name)
        self._unsettled.add(self)

    @classmethod
    def settle_all(cls) -> None:
        """The weights may change soon. So each call that needs them keeps a copy, or else computes its outputs now."""
        for late in list(cls._unsettled):
            cls._unsettled.discard(late)
            if late._call and not late._call.keep_weights(late._nbytes):
                with suppress(Eager):
                    late._fill(is_read=False)

    @classmethod
    def settle_with_backward(cls, at_once: Callable[[], bool]) -> None:
        """At the end of the pass that has begun there is more room, but a hook may change the weights before that."""
        if cls._unsettled:
            cls.settle_all() if at_once() else Variable._execution_engine.queue_callback(cls.settle_all)

    def real(self, name: str) -> Tensor:
        """The output as an ordinary tensor."""
        self._fill(is_read=True)
        return self._tied[name]

    def _fill(self, is_read: bool) -> None:
        if not (call := self._call):
            return
        outputs, self._call = call.outputs_in_full(is_read), None
        for name, tied in self._tied.items():
            tied.data = outputs[name]
            # If C++ code holds it just now, it stays a stand-in, which hands each call on.
            if (output := self._held[name]()) is not None and output._use_count() == 1:  # type: ignore[attr-defined]
                become(output, tied)
                self._tied[name] = output
                del vars(output)["late"], vars(output)["on_call"]
        call.hand_out(self._tied)


class Unread(Tensor):
    """It tells its layout, and any other use turns it into the real output."""

    is_unread = True
    late: LateOutputs
    on_call: str
    """Its name among the call's outputs."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in QUERIES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, _real, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For code that no torch function leads to, such as `torch.tensor` or a script function."""
        args, kwargs = tree_map_only(cls, lambda output: _real(output).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _real(output: Tensor) -> Tensor:
    return output.late.real(output.on_call) if isinstance(output, Unread) else output


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tied: Tensor, strides: tuple[int, ...]) -> Tensor:
        return Tensor._make_wrapper_subclass(Unread, tied.shape, strides, dtype=tied.dtype, device=tied.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
