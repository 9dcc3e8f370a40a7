"""Follow a rank file's ops, kernels, collectives and waits as it makes them, and enter them in a ledger."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from bench.worker.conduct import WAITS
from bench.worker.safety.lines import Lines
from bench.worker.waits.clocks import Clocks
from bench.worker.waits.collectives import NAMESPACES, Collectives
from bench.worker.waits.ledger import AccessLedger, Action, stack_in
from bench.worker.waits.operands import by_name, operands_of, tensors_in

_KERNEL_CODE = "<kernel "  # how the file name of a kit's launching function starts, in every version of the kit


class WaitWatch(TorchDispatchMode):
    """Ops take other paths under a dispatch mode, so the results of a watched call say nothing."""

    def __init__(self, file: Path, device: torch.device, on_gpu: bool) -> None:
        super().__init__()
        self._lines, self._device, self._on_gpu = Lines(file), device, on_gpu
        self._clocks = Clocks()
        self._ledger = AccessLedger(self._clocks, self._lines, "the main stream" if on_gpu else "the step")
        self._collectives = Collectives(self._clocks, self._ledger, device, is_nccl=on_gpu)
        self._thread: int | None = None
        self._returned_at = 0

    def watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that training calls. The result raises `MissingWait` at the first one."""

        def call(*inputs: Any) -> Any:
            stream = self._stream()
            self._ledger.hand_in(tensors_in(inputs, self._device), stream)
            with ExitStack() as stack:
                if self._thread is None:  # `step` calls the two halves, which are watched too
                    stack.enter_context(self._following())
                results = function(*inputs)
            self._ledger.require_joined(stream, (self._returned_at,))
            return results

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each not in (torch.Tensor, torch.nn.Parameter) for each in types):
            return NotImplemented  # a subclass first turns this into ops on plain tensors
        kwargs = kwargs or {}
        if threading.get_ident() != self._thread:
            return func(*args, **kwargs)
        arguments, here = by_name(func, args, kwargs), self._here()  # before the op, which may synchronize
        results = func(*args, **kwargs)
        if func.namespace in NAMESPACES:
            self._collectives.see(func, arguments, results, here)
        elif func is torch.ops.aten.record_stream.default:
            self._see_record_stream(*arguments.values())
        else:
            reads, writes, made = operands_of(func, arguments, results, self._device)
            for tensor in made:
                self._ledger.allocate(tensor.untyped_storage(), here.moment.stream)
            self._ledger.access(here, reads, writes)
        return results

    def _stream(self) -> int:
        return int(torch.cuda.current_stream().cuda_stream) if self._on_gpu else 0

    def _here(self) -> Action:
        return Action(self._clocks.tick(self._stream()), stack_in(self._lines))

    @contextmanager
    def _following(self) -> Iterator[None]:
        with ExitStack() as stack:

            def before(owner: object, name: str, see: Callable[..., None]) -> None:
                method = getattr(owner, name)

                def seen(*args: Any, **kwargs: Any) -> Any:
                    see(*args, *kwargs.values())
                    return method(*args, **kwargs)

                stack.enter_context(mock.patch.object(owner, name, seen))

            for kind in (dist.Work, *dist.Work.__subclasses__()):
                for name in vars(kind).keys() & WAITS:
                    before(kind, name, lambda work, *_: self._collectives.wait(work, self._stream()))
            before(torch.UntypedStorage, "resize_", self._see_resize)
            for name in ("capture_begin", "capture_end"):  # what is captured runs apart from all else, in a replay
                before(torch.cuda.CUDAGraph, name, lambda *_: self._clocks.synchronize())
            stack.callback(setattr, self, "_thread", None)
            stack.callback(sys.setprofile, sys.getprofile())
            self._thread = threading.get_ident()
            stack.enter_context(self)
            sys.setprofile(self._see_return)
            yield

    def _see_resize(self, storage: torch.UntypedStorage, _nbytes: int) -> None:
        self._ledger.take_away(storage, self._stream())
        self._ledger.allocate(storage, self._stream())

    def _see_record_stream(self, tensor: torch.Tensor, stream: torch.Stream) -> None:
        on_cuda = torch.cuda.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        )
        self._ledger.record_stream(tensor.untyped_storage(), on_cuda.cuda_stream)

    def _see_return(self, frame: FrameType, event: str, returned: Any) -> None:
        """The kit launches a kernel through ctypes, which the dispatcher never sees."""
        if event != "return":
            return
        if frame.f_code.co_filename == str(self._lines.file):
            self._returned_at = frame.f_lineno
        elif frame.f_code.co_filename.startswith(_KERNEL_CODE):
            inputs = [frame.f_locals[name] for name in frame.f_code.co_varnames[: frame.f_code.co_argcount]]
            self._ledger.access(self._here(), tensors_in(inputs, self._device), tensors_in(returned, self._device))
