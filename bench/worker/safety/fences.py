"""Give each tensor that a step makes memory of its own, between poisoned margins and, on a CPU, guard pages."""

import ctypes
import mmap
import weakref
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_GUARD_BYTES = 256 << 10
_MARGIN_BYTES = 64 << 10  # where there are no guard pages
_HUGE_PAGE_BYTES = 2 << 20
_ALIGNMENT = 64  # as torch's allocator has it; a library may choose its order of adding by an address
_UNWRITTEN = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")

Origin = int | str
"""The line that made a tensor, or the name of an input."""


class Poison(NamedTuple):
    """The 16 bits that fill unwritten tensors and margins, and the end at which a tensor meets its guard page."""

    unwritten: int
    margin: int
    at_end: bool


# The first is a NaN in every format. A maximum may pass over a NaN and a sum leaves it as it is, so the second has
# a vast number in unwritten tensors and a small one in the margins.
POISONS = (Poison(0x7FF7, 0x7FF7, at_end=True), Poison(0x7B7A, 0x3E3D, at_end=False))


@dataclass(eq=False)
class Fence:
    """One tensor's memory: the bytes from `begin` to `end` of `whole`, the rest of which is its margins."""

    origin: Origin
    whole: Tensor
    begin: int
    end: int
    poison: Poison
    guard_bytes: int


class Damage(NamedTuple):
    """A write to a margin."""

    origin: Origin
    nbytes: int
    offset: int
    """Of the first changed byte, from the tensor's start."""


class Listener(Protocol):
    """Is told where tensors lie."""

    def add(self, fence: Fence) -> None: ...
    def remove(self, fence: Fence) -> None: ...


def _reach(tensor: Tensor) -> int:
    """The bytes from the start of its storage to its own end."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize


class Fences(TorchFunctionMode):
    """Within this, new tensors move between fences. A dispatch mode would not do: ops take other paths under one."""

    def __init__(self, device: torch.device, line: Callable[[], int], guard_pages: bool) -> None:
        super().__init__()
        self._device, self._line, self.has_guard_pages = device, line, guard_pages
        self.poison = POISONS[0]
        self.poisoned: Container[Origin] | None = None
        """Tensors of other origins get zeros in place of poison. None stands for all."""
        self.origins: dict[Origin, None] = {}
        self.damage: Damage | None = None
        self.live: dict[Fence, None] = {}
        self.listener: Listener | None = None
        self._freed: list[Fence] = []
        self._clean_margins: dict[int, Tensor] = {}
        self._protect = ctypes.CDLL(None).mprotect
        self._protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        try:
            results = func(*args, **kwargs)
        except RuntimeError:  # fenced memory cannot grow, so a tensor that has to leaves its fence
            grown = args[0] if name in ("resize_", "resize_as_") else kwargs.get("out")
            if not isinstance(grown, Tensor) or grown.untyped_storage().resizable():
                raise
            grown.set_(grown.untyped_storage().clone(), grown.storage_offset(), (0,), (1,))
            return func(*args, **kwargs)
        # A collective may still be writing its result, and a graph that is being captured cannot wait for a check.
        namespace = getattr(func, "_qualified_op_name", getattr(func, "_name", "aten::"))
        if name == "__get__" or not namespace.startswith("aten::") or self.is_capturing():
            return results
        for result in results if isinstance(results, tuple | list) else [results]:
            if self._owns_its_memory(result) and not any(result is x for x in tree_leaves((args, kwargs))):
                self.enclose([result], self._line(), is_written=name not in _UNWRITTEN)
        return results

    def is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def enclose(self, tensors: list[Tensor], origin: Origin, is_written: bool = True) -> None:
        """Move `tensors`, which share their memory, between new fences."""
        self.sweep()
        # An op may leave its result at the start of a larger storage, as a reduced loss does.
        old = tensors[0].untyped_storage()[: max(map(_reach, tensors))]
        poison = self.poison
        if self.poisoned is not None and origin not in self.poisoned:
            poison = poison._replace(unwritten=0, margin=0)
        fence = self._allocate(origin, old.nbytes(), poison._replace(unwritten=0) if is_written else poison)
        storage = fence.whole.untyped_storage()[fence.begin : fence.end]
        if is_written:
            storage.copy_(old)
        else:
            fence.whole[fence.begin : fence.end + old.nbytes() % 2].view(torch.int16).fill_(poison.unwritten)
        self.mend(fence)
        with torch.no_grad():
            for tensor in tensors:
                tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        weakref.finalize(storage, self._freed.append, fence)
        self.origins[origin] = self.live[fence] = None
        if self.listener:
            self.listener.add(fence)

    def mend(self, fence: Fence) -> None:
        for margin, clean in self._margins(fence):
            margin.copy_(clean)

    def sweep(self) -> None:
        """Check the fences of the tensors that have gone, and free them."""
        while self._freed:
            self.check([fence := self._freed.pop()])
            del self.live[fence]
            if self.listener:
                self.listener.remove(fence)

    def check(self, fences: Iterable[Fence]) -> None:
        """The first damage that is found is kept in `damage`."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for fence in fences:
            for start, (margin, clean) in zip((0, fence.end), self._margins(fence), strict=True):
                if not self.damage and not torch.equal(margin, clean):
                    first = start + int((margin != clean).nonzero()[0])
                    self.damage = Damage(fence.origin, fence.end - fence.begin, first - fence.begin)

    def _owns_its_memory(self, x: Any) -> bool:
        if type(x) is not Tensor or x.layout != torch.strided or x.device != self._device or x.requires_grad:
            return False
        storage = x.untyped_storage()
        users = torch._C._storage_Use_Count(storage._cdata)  # the tensor, and `storage`
        return x.numel() > 0 and storage.resizable() and users == 2

    def _allocate(self, origin: Origin, nbytes: int, poison: Poison) -> Fence:
        if not self.has_guard_pages:
            whole = torch.empty(nbytes + 2 * _MARGIN_BYTES, dtype=torch.uint8, device=self._device)
            return Fence(origin, whole, _MARGIN_BYTES, _MARGIN_BYTES + nbytes, poison, 0)
        open_bytes = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, open_bytes + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE)
        if open_bytes >= _HUGE_PAGE_BYTES:
            with suppress(OSError):  # a kernel without huge pages only takes longer over the page faults
                pages.madvise(mmap.MADV_HUGEPAGE)
        whole = torch.frombuffer(pages, dtype=torch.uint8, offset=_GUARD_BYTES, count=open_bytes)
        for guard in (whole.data_ptr() - _GUARD_BYTES, whole.data_ptr() + open_bytes):
            if self._protect(guard, _GUARD_BYTES, 0):
                raise MemoryError("The system allows no more guard pages. Raise vm.max_map_count.")
        begin = (open_bytes - nbytes) // _ALIGNMENT * _ALIGNMENT if poison.at_end else 0
        return Fence(origin, whole, begin, begin + nbytes, poison, _GUARD_BYTES)

    def _margins(self, fence: Fence) -> list[tuple[Tensor, Tensor]]:
        """The two margins, each with what it should hold."""
        if (bits := fence.poison.margin) not in self._clean_margins:
            clean = torch.full((_MARGIN_BYTES,), bits, dtype=torch.int16, device=self._device)
            self._clean_margins[bits] = clean.view(torch.uint8)
        clean, before, after = self._clean_margins[bits], fence.whole[: fence.begin], fence.whole[fence.end :]
        return [(before, clean[: len(before)]), (after, clean[fence.end % 2 : fence.end % 2 + len(after)])]
