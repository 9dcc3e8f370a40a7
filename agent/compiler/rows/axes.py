"""Where a set of rows lies within a tensor, and where the ops that rearrange the tensor take it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Shape = Sequence[int]


class Axis(NamedTuple):
    """A part of a dimension: an element with the index `i` there has the place `i // step % size` on it."""

    dim: int
    step: int
    size: int


Axes = tuple[Axis, ...]
"""An element's places on these, the slowest first, make the number of its row."""


def whole(shape: Shape, *dims: int) -> Axes:
    return tuple(Axis(dim, 1, shape[dim]) for dim in dims if shape[dim] != 1)


def count_of(axes: Axes) -> int:
    return math.prod(axis.size for axis in axes)


def moved(axes: Axes, dims: Mapping[int, int]) -> Axes | None:
    """None if one of them lies in a dimension that has no new place."""
    return tuple(x._replace(dim=dims[x.dim]) for x in axes) if all(x.dim in dims for x in axes) else None


def reshaped(axes: Axes, shape: Shape, new_shape: Shape) -> Axes | None:
    """None if the new dimensions cut one of them unevenly."""
    found: list[Axis] = []
    for dim, step, size in axes:
        lowest = step * math.prod(shape[dim + 1 :])
        for new_dim, new_size in enumerate(new_shape):
            stride = math.prod(new_shape[new_dim + 1 :])
            low, high = max(lowest, stride), min(lowest * size, stride * new_size)
            if low >= high:
                continue
            pairs = ((low, lowest), (low, stride), (high, low), (lowest * size, high), (stride * new_size, high))
            if any(multiple % factor != 0 for multiple, factor in pairs):
                return None
            axis = Axis(new_dim, low // stride, high // low)
            if found and found[-1][:2] == (new_dim, axis.step * axis.size):
                axis = axis._replace(size=found.pop().size * axis.size)
            found.append(axis)
    return tuple(found)
