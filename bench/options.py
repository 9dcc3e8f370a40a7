"""The gate's settings."""

import re
from typing import Annotated, Any

from pydantic import Field, field_validator

from flatstep.files.options import Options

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([kmgt])(i?)b?")


class GateOptions(Options):
    """The flags of the gate."""

    promote_runs: Annotated[int, Field(ge=1)] = 3
    """Consecutive runs, each in fresh processes, that must all show the gain."""
    min_speedup: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 1.01
    """The gain that each run must show."""
    timeout: Seconds | None = None
    """Seconds for one call of a candidate. Default: 20 times the incumbent's step, and at least 10."""
    setup_timeout: Seconds | None = None
    """Seconds for loading a candidate and for its first call. Default: 6 times `timeout`, and at least 60."""
    max_memory: Annotated[int, Field(gt=0)] | None = None
    """One rank's budget, such as 2GiB. Default: the baseline's peak plus 10% or 256 MiB, whichever is more."""

    @field_validator("max_memory", mode="before")
    @classmethod
    def _parse_size(cls, value: Any) -> Any:
        if not isinstance(value, str) or value.isdigit():
            return value
        if not (size := _SIZE.fullmatch(value.strip().lower())):
            raise ValueError("give a size such as 512MiB or 60GB")
        decimal = value.strip().lower().endswith("b") and not size[3]
        return int(float(size[1]) * (1000 if decimal else 1024) ** ("kmgt".index(size[2]) + 1))
