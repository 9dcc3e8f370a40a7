"""The tape: each torch call that a model's Python made while it was traced. See `flatstep.training.witnessing`."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from flatstep.errors import FlatstepError
from flatstep.files.damage import how_to_restore, require_format
from flatstep.files.sizes import evaluate

FORMAT = 1
FORMULA = "formula"

Key = Any
"""A value as plain data: an integer, None, a text, or a tuple that starts with the kind of container.

The text is a tensor's name, or else a `repr`. `(FORMULA, text)` stands for a number that follows the named sizes.
"""

Role = Literal["deferred", "free", "read"]
"""A deferred call is left to the rank file. So is a free one, but that needs only the batch and has no side effect.

A read gives Python a value, such as that of `bool(mask.all())`. It needs only free calls, which are then made at once.
"""


class TapedCall(NamedTuple):
    """One call of a torch function."""

    key: Key
    """The function's name, its arguments and keywords, and the settings of torch that the model has changed."""
    role: Role
    result: Key
    described: Key
    """Each tensor that the call makes, or whose layout it changes, with its place among the tape's `tensors`."""


class Tape(BaseModel):
    """What a file's forward half stands for.

    The last call of each variant is the model's `return`. Its result names the tensors that the model leaves behind.
    """

    format: int = FORMAT
    derived: dict[str, str] = {}
    """The rounded quotients of the named sizes that its formulas use."""
    tensors: list[Key]
    """Each as its shape, strides, dtype and kind of device, and whether it requires a gradient."""
    variants: list[list[TapedCall]]

    @classmethod
    def read(cls, path: Path) -> "Tape":
        try:
            tape = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise FlatstepError(f"{path} is cut short or damaged. {how_to_restore(path)}") from None
        require_format(path, tape.format, FORMAT)
        return tape

    def text(self) -> str:
        """JSON with a line for each call."""

        def rows(items: list[Any]) -> str:
            return "[\n" + ",\n".join(map(json.dumps, items)) + "\n]"

        head = f'"format": {self.format}, "derived": {json.dumps(self.derived)}'
        return f'{{{head}, "tensors": {rows(self.tensors)}, "variants": [{", ".join(map(rows, self.variants))}]}}\n'

    def at(self, sizes: dict[str, int]) -> tuple[list[Key], list[list[TapedCall]]]:
        """The tensors and the variants, with these values for the named sizes."""
        sizes = dict(sizes)
        for name, formula in self.derived.items():
            sizes[name] = evaluate(formula, sizes)
        variants = [
            [TapedCall(*_filled(call, sizes)) if has_formula else call for call, has_formula in variant]
            for variant in self._marked_variants
        ]
        return list(_filled(self.tensors, sizes)), variants

    @cached_property
    def _marked_variants(self) -> list[list[tuple[TapedCall, bool]]]:
        """Most calls are the same at every size, so all sizes share those."""
        return [[(TapedCall(*_as_tuples(call)), _has_formula(call)) for call in each] for each in self.variants]


def _as_tuples(key: Key) -> Key:
    return tuple(map(_as_tuples, key)) if isinstance(key, list | tuple) else key


def _has_formula(key: Key) -> bool:
    return isinstance(key, list | tuple) and (FORMULA in key[:1] or any(map(_has_formula, key)))


def _filled(key: Key, sizes: dict[str, int]) -> Key:
    if not isinstance(key, list | tuple):
        return key
    if FORMULA in key[:1]:
        number = evaluate(key[1], sizes)
        return number if isinstance(number, int) else repr(number)
    return tuple(_filled(item, sizes) for item in key)
