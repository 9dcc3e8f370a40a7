"""A collective runs on a stream of its own, which starts after its caller's and which a wait joins."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from bench.worker.waits.clocks import Clocks
from bench.worker.waits.ledger import AccessLedger, Action, Stack
from bench.worker.waits.operands import operands_of, tensors_in

NAMESPACES = ("c10d", "_c10d_functional")
_COPY_THEIR_INPUT = ("all_reduce", "all_reduce_coalesced", "broadcast")


class Collectives:
    """Follows those of `torch.distributed` and the functional ones."""

    def __init__(self, clocks: Clocks, ledger: AccessLedger, device: torch.device, is_nccl: bool) -> None:
        """NCCL runs the collectives of a group one after another. gloo runs them side by side."""
        self._clocks, self._ledger, self._device, self._is_nccl = clocks, ledger, device, is_nccl
        self._streams: dict[str, int] = {}  # by group
        # The events at which they end. A work holds its tensors, so it is let go once it has been waited for.
        self._by_work: dict[Any, int] = {}
        self._by_waited_work: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._by_storage: dict[int, int] = {}

    def see(self, op: Any, arguments: dict[str, Any], results: Any, here: Action) -> None:
        """`here` is the call's place on the caller's stream."""
        name = op.overloadpacket.__name__
        if name == "wait_tensor":
            for tensor in tensors_in(arguments, self._device):
                if event := self._by_storage.pop(id(tensor.untyped_storage()), None):
                    self._clocks.wait(here.moment.stream, event)
        elif "group_name" in arguments:
            self._see_functional(op, arguments, results, here)
        elif "process_group" in arguments and results is not None:
            self._see_plain(name, arguments, results[-1] if isinstance(results, tuple) else results, here)

    def wait(self, work: Any, stream: int) -> None:
        """A work that no op has returned stands for several that were coalesced."""
        if work in self._by_work:
            self._by_waited_work[work] = self._by_work.pop(work)
        for event in [self._by_waited_work[work]] if work in self._by_waited_work else self._by_work.values():
            self._clocks.wait(stream, event)

    def _see_functional(self, op: Any, arguments: dict[str, Any], results: Any, here: Action) -> None:
        name, stream = op.overloadpacket.__name__, here.moment.stream
        reads, writes, made = operands_of(op, arguments, results, self._device)
        if name in ("isend", "irecv"):  # their schemas do not say what they do
            tensors = tensors_in(arguments, self._device)
            reads, writes = (tensors, made) if name == "isend" else ([], tensors + made)
        for tensor in made:
            self._ledger.allocate(tensor.untyped_storage(), stream)
        self._ledger.access(here, [x for x in reads if name in _COPY_THEIR_INPUT or not x.is_contiguous()], [])
        reads = [x for x in reads if name not in _COPY_THEIR_INPUT and x.is_contiguous()]
        group = arguments["group_name"]
        event = self._start(getattr(group, "group_name", group), stream, here.stack, reads, writes)
        self._by_storage |= {id(x.untyped_storage()): event for x in tensors_in(results, self._device) or reads}

    def _see_plain(self, name: str, arguments: dict[str, Any], work: Any, here: Action) -> None:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        only_sends = name == "send" or (name == "broadcast_" and arguments["root_rank"] == group.rank())
        inputs = [key for key in arguments if only_sends or key.startswith("input")]
        reads = tensors_in([arguments[key] for key in inputs], self._device)
        writes = tensors_in([x for key, x in arguments.items() if key not in inputs], self._device)
        if self._is_nccl and not arguments.get("async_op", True):  # it runs on the caller's stream
            self._ledger.access(here, reads, writes)
            return
        event = self._start(group.group_name, here.moment.stream, here.stack, reads, writes)
        self._by_work[dist.Work.unbox(work) or object()] = event

    def _start(self, group: str, after: int, stack: Stack, reads: list[Tensor], writes: list[Tensor]) -> int:
        """Returns the event at which it ends."""
        if not self._is_nccl or group not in self._streams:
            self._streams[group] = self._clocks.new_stream()
        stream = self._streams[group]
        self._clocks.wait(stream, self._clocks.record(after))
        self._ledger.access(Action(self._clocks.tick(stream), stack, is_collective=True), reads, writes)
        return self._clocks.record(stream)
