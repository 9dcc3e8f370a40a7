"""What was recorded beside the rank files when they were traced."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from flatten.config.settings import Settings
from flatten.errors import FlatstepError
from flatten.ir.layout import Layout

FORMAT = 1


class Manifest(BaseModel):
    """What the rank files take and assume, and the conditions under which they were proven."""

    format: int = FORMAT
    target: str
    settings: Settings
    conditions: dict[str, Any]
    """What the bits depend on besides the code; see `flatten.eager.conditions`."""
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
