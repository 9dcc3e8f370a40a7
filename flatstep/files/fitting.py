"""Find the formula in the named sizes that gives a number's values at a few samples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement, permutations

from flatstep.files.layout import Layout
from flatstep.files.size import Point, Size, value_at

_MOST_FACTORS = 4
_MOST_FACTOR_KINDS = 24
_LARGEST_DIVISOR = 64

_Values = tuple[int, ...]


class Fitter:
    """Sizes grow out of earlier ones: a number is a product of factors that have been met, or it is a new factor.

    A formula that fits is only a guess. What is built on it is proven at other sizes.
    """

    def __init__(self, samples: Sequence[Point], example: Mapping[str, int] | None = None) -> None:
        """The formulas have their values at `example`, which is the first sample by default."""
        self.samples = [dict(sample) for sample in samples]
        self.derived: dict[str, str] = {}
        """Each size that `derive` has named, with its formula in Python."""
        self.names = {name: Size.named(name, (example or samples[0])[name]) for name in samples[0]}
        self._factors: list[int] = [*self.names.values()]
        self._factors += [size + offset for size in list(self.names.values())[:3] for offset in (-1, 1)]
        self._products: dict[_Values, int] = {}
        self._found: dict[_Values, int | None] = {}

    def fit(self, values: Sequence[int], may_derive: bool = False) -> int | None:
        """With `may_derive`, a rounded quotient such as the length after a stride becomes a named size of its own."""
        values = tuple(values)
        if len(set(values)) == 1:
            return values[0]
        if self._found.get(values) is None:
            found = self.multiple(values) or self._new_factor(values)
            self._found[values] = found or (self._derive(values) if may_derive else None)
        return self._found[values]

    def layout(self, layouts: Sequence[Layout], may_derive: bool = False) -> Layout | None:
        if len({(each.dtype, len(each.shape)) for each in layouts}) > 1:
            return None
        shape = [self.fit(sizes, may_derive) for sizes in zip(*(each.shape for each in layouts), strict=True)]
        strides = [self.fit(steps) for steps in zip(*(each.strides for each in layouts), strict=True)]
        if None in (*shape, *strides):
            return None
        return Layout(layouts[0].dtype, tuple(shape), tuple(strides))  # type: ignore[arg-type]

    def multiple(self, values: Sequence[int]) -> int | None:
        """A constant times a product of known factors."""
        if not self._products:
            for count in range(1, _MOST_FACTORS + 1):
                for factors in combinations_with_replacement([(x, self._values(x)) for x in self._factors], count):
                    found = tuple(map(math.prod, zip(*(each for _, each in factors), strict=True)))
                    if _direction(found) not in self._products:
                        self._products[_direction(found)] = math.prod(size for size, _ in factors)
        product = self._products.get(_direction(values))
        at = next(number for number, value in enumerate(values) if value)
        if product is None or values[at] % self._values(product)[at]:
            return None
        return values[at] // self._values(product)[at] * product

    def _new_factor(self, values: _Values) -> int | None:
        found = next((each for each in self._sums(values) if self._values(each) == values), None)
        if isinstance(found, Size):
            self._learn(found // math.gcd(*found.terms.values()))
        return found

    def _sums(self, values: _Values) -> Iterator[int]:
        """Those that may fit: `a * x + b` for a product of up to two names, and two names added or subtracted."""
        names = list(self.names.values())
        for size in [*names, *map(math.prod, combinations_with_replacement(names, 2))]:
            given = self._values(size)
            if at := next((number for number, each in enumerate(given) if each != given[0]), None):
                slope = (values[at] - values[0]) // (given[at] - given[0])
                yield slope * size + values[0] - slope * given[0]
        for first, second in permutations(names, 2):
            yield from (first + second, first - second)

    def _derive(self, values: _Values) -> int | None:
        """Also a multiple of such a quotient, or what that adds to a size, as padding does."""
        for less in (0, *self.names.values()):
            whole = [value + each for value, each in zip(values, self._values(less), strict=True)]
            if len(set(whole)) == 1:
                continue
            if less and (known := self.multiple(whole)):
                return known - less
            for factor in dict.fromkeys((1, math.gcd(*whole))):
                if quotient := self._quotient([each // factor for each in whole]):
                    return factor * quotient - less
        return None

    def _quotient(self, values: list[int]) -> int | None:
        for divisor in range(2, _LARGEST_DIVISOR + 1):
            for name, size in reversed(self.names.items()):
                gaps = [divisor * value - each for value, each in zip(values, self._values(size), strict=True)]
                offsets = range(max(gaps), min(gaps) + divisor)
                offset = min(offsets, key=lambda each: (each not in (0, divisor - 1), abs(each)), default=None)
                if offset is not None and abs(offset) <= 2 * divisor:
                    new = f"{name.partition('_')[0]}_{len(self.derived) + 1}"
                    self.derived[new] = f"{size + offset} // {divisor}"
                    self.names[new] = Size.named(new, (int(size) + offset) // divisor)
                    for sample, value in zip(self.samples, values, strict=True):
                        sample[new] = value
                    self._learn(self.names[new])
                    return self.names[new]
        return None

    def _learn(self, factor: int) -> None:
        if factor not in self._factors and len(self._factors) < _MOST_FACTOR_KINDS:
            self._factors.append(factor)
            self._products.clear()

    def _values(self, size: int) -> _Values:
        return tuple(value_at(size, sample) for sample in self.samples)


def _direction(values: Sequence[int]) -> _Values:
    """The same for all multiples."""
    unit = math.gcd(*values) * (-1 if min(values) < 0 else 1) or 1
    return tuple(value // unit for value in values)
