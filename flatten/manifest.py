"""What was recorded beside the rank files when they were traced."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from flatten.errors import FlatstepError
from flatten.settings import Settings

FORMAT = 1


class Layout(NamedTuple):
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
        return f"{dtype}{list(self.shape)}" + f" strides {list(self.strides)}" * with_strides


class Manifest(BaseModel):
    format: int = FORMAT
    target: str
    settings: Settings
    conditions: dict[str, Any]
    """What the bits depend on besides the code; see `flatten.conditions`."""
    flops_per_rank: float
    """The model's FLOPs in one step, for one device. Recomputation does not count."""
    measured_peak_tflops: float
    """One rank's matmul rate, with all ranks at work."""
    compute_dtype: str
    loss_dtype: str
    params: dict[str, Layout]
    """Rank 0's parameters (its shards of them), buffers and batch, as `step` takes them."""
    buffers: dict[str, Layout]
    batch: dict[str, Layout]
    splits: dict[str, str]
    """How each sharded parameter is laid out over the ranks."""
    batch_constants: dict[str, str]
    """What in the batch is no tensor, by its repr. The trace has these values built in."""
    frozen: list[str]
    """The parameters that do not require a gradient."""
    eval_modules: list[str]
    """The modules that were not in train mode. The model itself is ""."""
    blocks: list[str]

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            values = json.loads(path.read_bytes())
            if values["format"] != FORMAT:
                raise FlatstepError(f"{path} has format {values['format']}; this flatstep reads {FORMAT}.")
            return cls.model_validate(values)
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise FlatstepError(f"Cannot read {path}; restore it from git. ({error})") from None

    def text(self) -> str:
        """JSON with a line for each entry, which reads well in a diff."""

        def field(value: Any) -> str:
            if not (isinstance(value, dict) and value):
                return json.dumps(value)
            entries = ",\n".join(f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            return f"{{\n{entries}\n  }}"

        fields = ",\n".join(f'  "{key}": {field(value)}' for key, value in self.model_dump().items())
        return f"{{\n{fields}\n}}\n"


def changed_conditions(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{key} is {current.get(key)}, was {recorded.get(key)}"
        for key in recorded | current
        if recorded.get(key) != current.get(key)
    ]
