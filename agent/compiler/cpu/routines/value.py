"""What a routine knows of a tensor."""

import math
from typing import NamedTuple

from flatstep.files.layout import Layout


class Operand(NamedTuple):
    """A tensor as a routine sees it: its name in the file, and its layout."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __str__(self) -> str:
        return f"${self.name}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def memory_order(self) -> list[int]:
        """Its dimensions that are longer than 1, the outermost first."""
        return sorted((dim for dim, size in enumerate(self.shape) if size > 1), key=lambda dim: -self.strides[dim])

    @property
    def is_dense(self) -> bool:
        return Layout(self.dtype, self.shape, self.strides).is_dense

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense and self.memory_order == sorted(self.memory_order)
