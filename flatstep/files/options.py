"""Flags as validated models."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from flatstep.errors import FlatstepError


class Options(BaseModel):
    """A group of flags, checked when they are set."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    def updated(self, **flags: Any) -> Self:
        """These options, overridden by the flags that are not None."""
        given = {key: value for key, value in flags.items() if value is not None}
        try:
            return type(self)(**self.model_dump() | given)
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            reason = problem["msg"].replace("Input", "it", 1).removeprefix("Value error, ")
            raise FlatstepError(f"Bad --{key.replace('_', '-')} {given.get(key)}: {reason}.") from None

    def taking(self, flags: dict[str, Any]) -> Self:
        """The same, from those of `flags` that are its own, which it removes."""
        return self.updated(**{key: flags.pop(key) for key in type(self).model_fields if key in flags})
