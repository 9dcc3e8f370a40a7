"""The sizes at which the gate checks a file that has named sizes."""

import random

from bench.side import Draw
from flatstep.files.size import Point
from flatstep.files.sizes import Sizes, volume
from flatten.control.launcher import new_seed

_UNSEEN = 4


def proven_draws(sizes: Sizes | None) -> list[Draw]:
    """The corners, in each variant. The baseline is known to equal eager on these."""
    if not sizes:
        return []
    masks = dict.fromkeys((None, sizes.mask))
    return [Draw(new_seed(), sizes=point, mask=mask) for point in sizes.corners for mask in masks]


def largest_draw(sizes: Sizes | None, is_timed: bool) -> Draw:
    """At the largest of the sizes that are timed, or else of all that are proven. It computes every row."""
    point = max(sizes.mix if is_timed else sizes.corners, key=volume) if sizes else None
    return Draw(new_seed(), sizes=point, may_skip=False)


def timed_sizes(sizes: Sizes | None, earlier_timings: int) -> list[Point | None]:
    """The mix, with the typical size first. Each timing takes the rest in another order, since it may end early."""
    if not sizes:
        return [None]
    typical, *others = sizes.mix
    spread = [others[number] for first in range(3) for number in range((first + earlier_timings) % 3, len(others), 3)]
    return [typical, *spread]


def unseen_draws(sizes: Sizes | None) -> list[Draw]:
    """At new sizes, of which no prompt can have told. In the first half, each size is odd if it can be."""
    if not sizes:
        return []
    chance = random.Random(new_seed())

    def near(point: Point, is_odd: bool) -> Point:
        below = {name: range(each.lowest, point[name] + 1, each.step) for name, each in sizes.ranges.items()}
        odd = {name: [value for value in values if value % 2 and value > 1] for name, values in below.items()}
        return {name: chance.choice((is_odd and odd[name]) or values) for name, values in below.items()}

    # Below a size that is known to fit in memory.
    highest = [point for point in sizes.corners if not any(_is_below(point, other) for other in sizes.corners)]
    bounds = [max(highest, key=volume)] * 2 + chance.choices(highest, k=_UNSEEN - 2)
    return [
        Draw(new_seed(), sizes=near(bound, number < _UNSEEN // 2), mask=sizes.mask if number % 2 else None)
        for number, bound in enumerate(bounds)
    ]


def _is_below(point: Point, other: Point) -> bool:
    return point != other and all(point[name] <= other[name] for name in point)
