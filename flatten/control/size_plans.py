"""Choose the sizes at which a workload with named sizes is traced, proven and timed."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from flatstep.files.ranges import Range
from flatstep.files.size import Point
from flatstep.files.sizes import mix_of, volume

_FEWEST_VALUES = 3  # two would fit any line


@dataclass(frozen=True)
class Plan:
    """The named sizes that a workload asks for."""

    ranges: dict[str, Range]
    typical: Point
    seen: list[tuple[Point, int]]
    """Each size that a recording has met, with its number of calls."""

    @classmethod
    def of(cls, ranges: dict[str, Any], typical: Point, seen: list[Any]) -> "Plan":
        return cls({name: _widened(Range(*each)) for name, each in ranges.items()}, typical, list(map(tuple, seen)))

    def coarser(self) -> "Plan | None":
        """With only multiples of what all sizes so far were multiples of. A model may need that, as for patches."""
        steps = {name: math.gcd(*(point[name] for point, _ in self.seen)) for name in self.ranges}
        ranges = {
            name: _widened(Range(-(-each.lowest // steps[name]) * steps[name], each.highest, steps[name]))
            for name, each in self.ranges.items()
            if self.seen
        }
        return replace(self, ranges=ranges) if max(steps.values()) > 1 else None

    def within(self, fits: Callable[[float], bool]) -> "Plan":
        """Without those sizes beyond the recorded ones that would take too much memory.

        `fits` gets how many times the typical step's memory may be needed.
        """
        ranges, largest = dict(self.ranges), self.largest
        for name, (lowest, highest, step) in ranges.items():
            while highest > largest[name] and not fits(
                volume(self.low | {name: highest}) / volume(self.typical) * highest / self.typical[name]
            ):
                highest = max(largest[name], lowest + (highest - lowest) // step // 2 * step)
            ranges[name] = _widened(Range(lowest, highest, step))
        return replace(self, ranges=ranges)

    def samples(self, count: int, are_neighbours: bool = False) -> list[Point]:
        """A little below the typical size, with odd and even values of each size, and none that is 1."""
        chance, columns = random.Random(0), {}
        for name, each in self.ranges.items():
            typical = self.typical[name]
            # A library may take another path where a length is aligned.
            values = [x for x in each.values if x > 1 and (x % 8 or typical <= 16 or each.step > 1)]
            near = sorted(values, key=lambda value: (value > typical, abs(value - typical)))
            near = near[: count if are_neighbours else max(count, typical // 2 // each.step)]
            chance.shuffle(near)
            odd, even = ([value for value in near if value // each.step % 2 == rest] for rest in (1, 0))
            columns[name] = (list(dict.fromkeys([*odd[:1], *even[:1], *near])) * count)[:count]
            chance.shuffle(columns[name])
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    @property
    def mix(self) -> list[Point]:
        """Of declared sizes, it is spread evenly over the ranges."""
        spread = [
            ({name: each.values[len(each.values) * part // 16] for name, each in self.ranges.items()}, 1)
            for part in range(16)
        ]
        return [self.typical, *mix_of(self._served or spread)]

    @property
    def largest(self) -> Point:
        """That training is known to need."""
        highest = {name: each.highest for name, each in self.ranges.items()}
        return max((point for point, _ in self._served), key=volume, default=highest)

    @property
    def low(self) -> Point:
        """The smallest in which no size is 1, for which ATen has paths of its own."""
        return {name: next(value for value in each.values if value > 1) for name, each in self.ranges.items()}

    @property
    def corners(self) -> list[Point]:
        """The smallest, the largest, and each size at its ends while the others are not."""
        ranges, largest = self.ranges.items(), self.largest
        points = [{name: each.lowest for name, each in ranges}, largest]
        points += [self.typical | {name: each.lowest} for name, each in ranges]
        points += [self.low | {name: each.highest} for name, each in ranges if each.highest > largest[name]]
        return [point for number, point in enumerate(points) if point not in points[:number]]

    @property
    def _served(self) -> list[tuple[Point, int]]:
        return [each for each in self.seen if all(each[0][name] in x.values for name, x in self.ranges.items())]


def _widened(given: Range) -> Range:
    """Until it has enough values for the samples."""
    lowest, highest, step = given.lowest, given.values[-1] if given.values else given.lowest, given.step
    while sum(value > 1 for value in range(lowest, highest + 1, step)) < _FEWEST_VALUES:
        lowest, highest = (lowest - step, highest) if lowest - step > 1 else (lowest, highest + step)
    return Range(lowest, highest, step)
