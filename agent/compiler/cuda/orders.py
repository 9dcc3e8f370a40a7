"""The orders in which ATen's CUDA kernels add up a row, as read from torch 2.11 on sm_90."""

from typing import NamedTuple

_WARP = 32
_SHARED_BYTES = 48 << 10


class Order(NamedTuple):
    """Thread t takes `width` elements from t * width on, and then moves on by threads * width."""

    threads: int
    width: int
    warps: int
    """How many warps the tree over the warps spans. 0 for no trees: lane after lane, then warp after warp."""
    sums_each_lane: bool = False
    """Each of the `width` elements has a sum of its own, and those are added in order."""
    has_ragged_ends: bool = False
    """Elements before the first aligned address, and after the last whole turn, are taken one to a thread."""


NORM = Order(threads=128, width=4, warps=4)
NORM_BACKWARD = Order(threads=128, width=4, warps=32)


def of_sum(rows: int, length: int, itemsize: int) -> Order | None:
    """Of `sum` and `mean`. None where ATen gives a row more than a warp's width, or several blocks."""
    width = 16 // itemsize if length >= 128 else 1
    most_lanes = _power_of_two_below(min(length // width, 512))
    height = min(_power_of_two_below(min(rows, 512)), 512 // min(most_lanes, _WARP))
    lanes = min(most_lanes, 512 // height)
    if length % width or lanes > _WARP:
        return None
    if -(-length // lanes) < min(16 * height, 256):
        return Order(lanes, width, warps=1, sums_each_lane=width > 1)
    if lanes < _WARP or -(-length // (lanes * height)) >= 256:
        return None
    return Order(lanes * height, width, warps=height, sums_each_lane=width > 1)


def of_softmax(length: int, itemsize: int) -> Order:
    if length <= 2048:
        return _in_a_warp(length)
    if length <= 9 * 1024:  # the row stays in registers
        return Order(1024, 1, warps=32)
    return Order(1024, 16 // itemsize, warps=32, has_ragged_ends=not _fits_shared_memory(length, itemsize, 1024))


def of_softmax_backward(length: int, itemsize: int) -> Order:
    if length <= 1024:
        return _in_a_warp(length)
    width = 16 // itemsize
    threads = max(_WARP, _power_of_two_above(min(length // width, 1024) // 2))
    if _fits_shared_memory(length, itemsize, threads):
        return Order(threads, width, warps=32)
    return Order(threads, width, warps=0, has_ragged_ends=True)


def _in_a_warp(length: int) -> Order:
    return Order(min(_WARP, _power_of_two_above(length)), 1, warps=1)


def _fits_shared_memory(length: int, itemsize: int, threads: int) -> bool:
    return length % (16 // itemsize) == 0 and length < (_SHARED_BYTES - 4 * threads // _WARP) // itemsize


def _power_of_two_below(count: int) -> int:
    return 1 << count.bit_length() - 1


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()
