"""Trace a model whose backward pass adds to `.grad` by itself, as torchtitan's Linear does.

The trace is of a call that finds no gradient there, and training uses it only for such calls.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode


@contextmanager
def hiding_the_tracer() -> Iterator[None]:
    """Such a library refuses a tracer, or takes another path for it. The file must have the path that eager takes."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            is_outside = type(module) is ModuleType and name.partition(".")[0] not in ("torch", "flatten")
            if is_outside and vars(module).get("get_proxy_mode") is get_proxy_mode:
                stack.enter_context(mock.patch.object(module, "get_proxy_mode", lambda: None))
        yield


@contextmanager
def noting_reads_of_grads(params: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """The list gets each of the `params` whose `.grad` is read."""
    own, reads = set(map(id, params)), list[Tensor]()
    plain: Any = Tensor.grad

    def read(tensor: Tensor) -> Any:
        reads.extend([tensor] if id(tensor) in own else [])
        return plain.__get__(tensor)

    Tensor.grad = property(read, plain.__set__)  # type: ignore[assignment]
    try:
        yield reads
    finally:
        del Tensor.grad
