"""What a manifest and a recording say of named sizes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from types import CodeType
from typing import Any

from pydantic import BaseModel

from flatstep.files.layout import Layout
from flatstep.files.ranges import Range, ranges_text
from flatstep.files.size import Point, Size

_MIX = 7

_Formula = int | str

Mask = tuple[str, int | None]
"""A tensor of the batch that has only zeros and ones, and the one value that it is to have, or None for both."""


class Form(BaseModel):
    """How the layouts of a batch follow from the named sizes."""

    places: dict[str, tuple[str, int, int]]
    """Where to read each size: a tensor, its dimension, and by how much that is longer than the size."""
    derived: dict[str, str] = {}
    """Further sizes, each a rounded quotient of an earlier one."""
    layouts: dict[str, tuple[str, list[_Formula], list[_Formula]]]

    @classmethod
    def of(cls, layouts: Mapping[str, Layout], names: Mapping[str, Size], derived: Mapping[str, str]) -> "Form | None":
        """None if the shapes do not show each size."""
        places: dict[str, tuple[str, int, int]] = {}
        for key, layout in layouts.items():
            for dim, length in enumerate(layout.shape):
                for name in (name for name, size in names.items() if type(length - size) is int):
                    places.setdefault(name, (key, dim, length - names[name]))
        if not all(name in places or name in derived for name in names):
            return None
        formulas: Any = {
            key: (dtype, *([repr(n) if isinstance(n, Size) else n for n in each] for each in numbers))
            for key, (dtype, *numbers) in layouts.items()
        }
        own = {name: places[name] for name in names if name not in derived}
        return cls(places=own, derived=dict(derived), layouts=formulas)

    def sizes_in(self, batch: Mapping[str, Any]) -> Point | None:
        """`batch` has tensors or layouts. Whether the rest of it fits these sizes is for `at` to show."""
        try:
            return {name: batch[key].shape[dim] - more for name, (key, dim, more) in self.places.items()}
        except (KeyError, IndexError, AttributeError):
            return None

    def completed(self, point: Mapping[str, int]) -> Point:
        """With the derived sizes."""
        values = {name: point[name] for name in self.places}
        for name, formula in self.derived.items():
            values[name] = evaluate(formula, values)
        return values

    def at(self, point: Point) -> dict[str, Layout]:
        values = self.completed(point)
        return {
            key: Layout(dtype, *(tuple(evaluate(each, values) for each in formulas) for formulas in numbers))
            for key, (dtype, *numbers) in self.layouts.items()
        }

    def text_of(self, key: str) -> str:
        """As a rank file's comments have it, but without strides."""
        dtype, shape, _ = self.layouts[key]
        return f"{str(Layout(dtype, (), ()))[:-2]}[{', '.join(map(str, shape))}]"


class Sizes(BaseModel):
    """The sizes that a rank file serves."""

    ranges: dict[str, Range]
    mix: list[Point]
    """What the gate times. The first is the typical size, at which the rest of the manifest describes the step."""
    corners: list[Point]
    """The smallest and the largest sizes. They and the mix have been proven against eager."""
    samples: list[Point]
    """Where the step was traced. They are unlike enough for a formula to be found from them."""
    form: Form
    mask: Mask | None = None
    """What makes a call take the second variant, if there is one."""

    def serves(self, point: Point | None) -> bool:
        return point is not None and all(point[name] in each.values for name, each in self.ranges.items())

    def __str__(self) -> str:
        return ranges_text(self.ranges)


def point_text(point: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in point.items())


def volume(point: Point) -> int:
    return math.prod(point.values())


def mix_of(seen: Sequence[tuple[Point, int]]) -> list[Point]:
    """A few sizes that stand for all that were seen, each as often as its share of the calls."""
    counts = Counter({tuple(point.items()): count for point, count in seen})
    ordered = sorted(map(dict, counts.elements()), key=volume)
    return [ordered[len(ordered) * (2 * number + 1) // (2 * _MIX)] for number in range(_MIX)]


def evaluate(formula: _Formula, values: Point) -> Any:
    return formula if isinstance(formula, int) else eval(_compiled(formula), {"__builtins__": {"float": float}}, values)


@cache
def _compiled(formula: str) -> CodeType:
    return compile(formula, "<size>", "eval")
