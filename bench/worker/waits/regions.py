"""Whether two views of one storage have a byte in common."""

from typing import Any, NamedTuple

import numpy
from numpy.lib.stride_tricks import as_strided
from torch import Tensor


class Region(NamedTuple):
    """The bytes of a storage that a tensor covers."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Region":
        size = tensor.itemsize
        strides = (stride * size for stride in tensor.stride())
        return cls(int(tensor.storage_offset()) * size, (*tensor.shape, size), (*strides, 1))

    def overlaps(self, other: "Region") -> bool:
        """Exactly, so that two streams may fill different columns of one buffer."""
        start = numpy.zeros(1, numpy.uint8)
        return bool(numpy.shares_memory(self._as_array(start), other._as_array(start)))

    def _as_array(self, start: Any) -> Any:
        """It has no memory behind it, and is never read."""
        return as_strided(as_strided(start, (self.offset + 1,), (1,))[self.offset :], self.shape, self.strides)
