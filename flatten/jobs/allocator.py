"""Tell glibc how a worker's heap should behave."""

import ctypes
import mmap

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_WORTH_ADVICE_BYTES = 256 << 10  # neighbours on the heap then share huge pages
_LIBC = ctypes.CDLL(None)


def steady_allocator() -> None:
    """Keep glibc from returning the heap to the system between steps, as a GPU's allocator keeps its memory.

    Whether it does depends on what happens to lie at the top of the heap. That is luck, it lasts for a
    process's life, and the page faults make one process of a 135M model 20% slower than its twin.
    """
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # where glibc's own moving threshold ends up


def avoid_page_faults() -> None:
    """Put even the largest tensors on the heap, and ask for huge pages there. It is for a job that times nothing.

    A training script gets new pages for each tensor over 32 MiB, which can take a third of a short step.
    """
    if not hasattr(_LIBC, "mallopt"):
        return
    _LIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    _LIBC.mallopt(_M_MMAP_MAX, 0)
    # The heap grows by this block and stays so. It takes no memory until something is written there.
    _LIBC.malloc.restype, size = ctypes.c_void_p, psutil.virtual_memory().available // 2
    if block := _LIBC.malloc(ctypes.c_size_t(size)):
        _advise_huge_pages(block, size)
        _LIBC.free(ctypes.c_void_p(block))


def on_huge_pages(unwritten: torch.Tensor) -> torch.Tensor:
    """For the tensors that every new worker keeps, whose first page faults can take as long as a step."""
    if unwritten.is_cpu and unwritten.nbytes >= _WORTH_ADVICE_BYTES:
        _advise_huge_pages(unwritten.data_ptr(), unwritten.nbytes)
    return unwritten


def _advise_huge_pages(address: int, size: int) -> None:
    start = address - address % mmap.PAGESIZE
    _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(address + size - start), mmap.MADV_HUGEPAGE)
