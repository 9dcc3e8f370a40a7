"""How the LLM is asked."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from bench.options import Seconds
from flatstep.files.options import Options

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Effort = Literal["default", "none", "minimal", "low", "medium", "high", "xhigh", "max"]


class LLMOptions(Options):
    """The flags that say how the LLM is asked."""

    effort: Effort | None = None
    """`default` sends none. None is `high` for the providers' own servers, and `default` for others."""
    max_output_tokens: Annotated[int, Field(gt=0)] = 64_000
    """A strong reply has been 29 kB of kernels, and reasoning counts too."""
    context_tokens: Annotated[int, Field(gt=0)] | None = None
    price: tuple[Dollars, Dollars, Dollars] | None = None
    """For a million tokens of input, of output and of cached input."""
    retries: Annotated[int, Field(ge=0)] = 10
    llm_timeout: Seconds = 3600
    """For one request, however steadily its stream trickles."""
    replies: Annotated[int, Field(ge=1, le=64)] = 1
    """How many are asked for at once."""
    hint: tuple[str, ...] = ()
    prompts: Path | None = None
    """A folder whose files replace those of the same names in `prompts/`."""

    @field_validator("price", mode="before")
    @classmethod
    def _parse_price(cls, value: Any) -> Any:
        parts = value.replace("$", "").replace("/", ",").split(",") if isinstance(value, str) else value
        if parts is not None and not (isinstance(parts, list | tuple) and len(parts) in (2, 3)):
            raise ValueError("give dollars for a million tokens as INPUT,OUTPUT or INPUT,OUTPUT,CACHED, such as 5,25")
        return parts and (*parts, parts[0])[:3]

    @field_validator("hint", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("prompts")
    @classmethod
    def _absolute(cls, value: Path | None) -> Path | None:
        return value and value.expanduser().absolute()
