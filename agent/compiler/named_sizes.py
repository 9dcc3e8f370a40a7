"""The named sizes of a rank file, as the compiler sees them."""

import math
from collections.abc import Iterator, Mapping, Sequence

from flatstep.files.fitting import Fitter
from flatstep.files.layout import Layout
from flatstep.files.size import Point, Size
from flatstep.files.sizes import Sizes


class NamedSizes:
    """A file without any has no `names`, and one size at which to probe."""

    def __init__(self, sizes: Sizes | None = None) -> None:
        self.names: dict[str, Size] = {}
        """In the order in which the file's functions take them."""
        self.samples: list[Point] = [{}]
        """Where the file is watched."""
        self.probed: list[Point] = [{}]
        """Where a kernel must have ATen's bits. The first is the typical size."""
        self.highest: Point = {}
        if sizes:
            complete = sizes.form.completed
            self.samples = list(map(complete, sizes.samples))
            self._fitter = Fitter(self.samples, complete(_example(sizes)))
            self.names = self._fitter.names
            self.highest = complete({name: each.highest for name, each in sizes.ranges.items()})
            points = {repr(point): point for point in (sizes.mix[0], *sizes.corners, *sizes.samples, *sizes.mix)}
            self.probed = list(map(complete, points.values()))

    @property
    def example(self) -> Point:
        return {name: int(size) for name, size in self.names.items()}

    def number(self, values: Sequence[int]) -> int | None:
        """From its value at each sample."""
        return self._fitter.fit(values) if self.names else values[0]

    def layouts(self, seen: Sequence[Mapping[str, Layout]]) -> dict[str, Layout]:
        """From those at each sample. One that follows no formula is left out."""
        if not self.names:
            return dict(seen[0])
        common = (key for key in seen[0] if all(key in each for each in seen))
        fitted = {key: self._fitter.layout([each[key] for each in seen]) for key in common}
        return {key: layout for key, layout in fitted.items() if layout}


def _example(sizes: Sizes) -> Point:
    """About the largest that training needs. Primes stand in no chance relation to the model's own sizes."""
    taken: list[int] = []
    for name, each in sizes.ranges.items():
        largest = max(point[name] for point in sizes.mix) // each.step
        taken.append(next(prime for prime in _primes(max(largest, 3)) if prime not in taken))
    return {name: prime * each.step for prime, (name, each) in zip(taken, sizes.ranges.items(), strict=True)}


def _primes(start: int) -> Iterator[int]:
    for number in range(start, 2 * start + 64):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
