"""Trace through torch_remat, which is torchtitan's checkpointing. Its bookkeeping changes no value."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from flatstep.errors import FlatstepError
from flatstep.workloads.source_lines import current_line

_USUAL_SIZE = 1009


class Hollows:
    """For a result that it does not recompute, it makes a tensor without memory, and then views of that."""

    def __init__(self) -> None:
        self._storages: set[torch.UntypedStorage] = set()

    def are_made_by(self, op: Any, args: Any) -> bool:
        if op is torch.ops.aten.set_.source_Storage_storage_offset:
            with suppress(RuntimeError):  # it has no memory
                if args[1].data_ptr():
                    raise FlatstepError(f"{current_line()} gives a tensor another storage, and a trace cannot.")
            return True
        return bool(self._storages) and op.is_view and args[0].untyped_storage() in self._storages

    def make(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Outside the trace."""
        with disable_proxy_modes_tracing():
            if not op.is_view and isinstance(args[0], FakeTensor):
                args = args[0], args[0].new_empty_strided(*args[3:]).untyped_storage(), *args[2:]
            result = op(*args, **kwargs)
        self._storages.add(args[0].untyped_storage())
        return result


@contextmanager
def answering_as_for_usual_sizes() -> Iterator[None]:
    """It asks whether a tensor is empty, or lies in another, to choose what to keep. Any answer gives eager's bits."""
    plain, construct = torch.SymBool.__bool__, torch._C._construct_storage_from_data_pointer

    def storage(address: int, device: torch.device, nbytes: Any) -> Any:
        return construct(address, device, 0 if isinstance(nbytes, torch.SymInt) else nbytes)

    def answer(condition: Any) -> bool:
        try:
            return bool(plain(condition))
        except GuardOnDataDependentSymNode:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch_remat"):
                raise
        symbols = sorted(condition.node.expr.free_symbols, key=str)
        return bool(condition.node.expr.subs({symbol: _USUAL_SIZE + at for at, symbol in enumerate(symbols)}))

    with mock.patch.object(torch.SymBool, "__bool__", answer), mock.patch.object(torch._C, construct.__name__, storage):
        yield
