"""A set of rows is followed through a reshape to the very elements that torch puts there."""

import math
import random

import torch

from agent.compiler.rows.axes import reshaped, whole
from flatstep.files.size import Size


def row_numbers(axes, shape):
    numbers = torch.zeros(shape, dtype=torch.int64)
    for dim, step, size in axes:
        places = torch.arange(shape[dim]) // step % size
        numbers = numbers * size + places.view([-1 if each == dim else 1 for each in range(len(shape))])
    return numbers


def some_shape(factors, chance):
    cuts = sorted(chance.choices(range(len(factors) + 1), k=3))
    return [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, len(factors)], strict=True)]


def test_random_reshapes_keep_each_elements_row():
    chance, followed = random.Random(0), 0
    for _ in range(500):
        factors = chance.choices([2, 3, 4], k=4)
        shape = some_shape(factors, chance)
        new_shape = some_shape(factors if chance.random() < 0.7 else chance.sample(factors, 4), chance)
        axes = whole(shape, *chance.sample(range(4), 2))
        if (found := reshaped(axes, shape, new_shape)) is not None:
            followed += 1
            assert row_numbers(found, new_shape).equal(row_numbers(axes, shape).view(new_shape))
    assert 400 < followed < 500


def test_a_named_size_is_cut_only_where_that_holds_at_every_size():
    length = Size.named("T", 6)
    rows = whole([4 * length, 8], 0)
    assert reshaped(rows, [4 * length, 8], [4, length, 2, 4]) == whole([4, length], 0, 1)
    assert reshaped(whole([length, 4], 0), [length, 4], [4, length]) is None
