"""How a tensor lies in memory, as plain data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from flatstep.files.size import Size, value_at


class Layout(NamedTuple):
    """A tensor's dtype, shape and strides."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        return cls(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tuple(tensor.stride()))

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Layout":
        return cls(fields[0], tuple(fields[1]), tuple(fields[2]))

    @property
    def has_named_sizes(self) -> bool:
        return any(isinstance(number, Size) for number in (*self.shape, *self.strides))

    def at(self, point: Mapping[str, int]) -> "Layout":
        """With these values for its named sizes."""
        shape, strides = (tuple(value_at(number, point) for number in each) for each in (self.shape, self.strides))
        return Layout(self.dtype, shape, strides)

    @property
    def extent(self) -> int:
        """How many elements lie from its first to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return last + 1 if all(self.shape) else 0

    @property
    def nbytes(self) -> int:
        return self.extent * self.itemsize

    @property
    def itemsize(self) -> int:
        import torch

        return int(getattr(torch, self.dtype).itemsize)

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill their extent, each with a place of its own."""
        step = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != step:
                return False
            step *= size
        return True

    def on_meta(self) -> Any:
        import torch

        return torch.empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype), device="meta")

    def __str__(self) -> str:
        """As the rank files' comments have it: `f32[2, 64]`, with strides unless they are row-major."""
        odd = any(n > 1 and a != b for n, a, b in zip(self.shape, self.strides, self._row_major(), strict=True))
        return self._text(with_strides=odd)

    def exactly(self) -> str:
        """The same, but the stride of a dimension of size 1 counts too."""
        return self._text(with_strides=list(self.strides) != self._row_major())

    def _row_major(self) -> list[int]:
        return [math.prod(max(size, 1) for size in self.shape[dim + 1 :]) for dim in range(len(self.shape))]

    def _text(self, with_strides: bool) -> str:
        dtype = self.dtype.replace("float", "f").replace("int", "i").replace("ui", "u")
        return f"{dtype}{list(self.shape)}" + (f" strides {list(self.strides)}" if with_strides else "")
