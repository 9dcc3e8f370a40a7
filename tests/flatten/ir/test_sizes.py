"""Formulas in named sizes: their arithmetic, how they are found, and how their ranges are typed."""

import math
import random

import pytest

from flatstep.errors import FlatstepError
from flatstep.files.fitting import Fitter
from flatstep.files.ranges import parse_ranges, ranges_text
from flatstep.files.settings import validate_settings
from flatstep.files.size import Inexact, Size, value_at

B, T = Size.named("B", 5), Size.named("T", 37)
SAMPLES = [{"B": b, "T": t} for b, t in [(2, 45), (4, 38), (3, 51), (4, 40), (2, 33), (3, 26), (5, 47), (2, 52)]]


def polynomial(chance):
    terms = (math.prod(chance.choices([B, T], k=chance.randrange(4))) * chance.randint(-9, 9) for _ in range(3))
    return sum(terms)


def test_arithmetic_and_its_text_hold_at_every_size():
    chance = random.Random(0)
    for _ in range(300):
        x, y, point = polynomial(chance), polynomial(chance), {"B": chance.randint(1, 9), "T": chance.randint(1, 99)}
        a, b = value_at(x, point), value_at(y, point)
        for found, expected in ((x + y, a + b), (x - y, a - b), (x * y, a * b), (3 - x, 3 - a)):
            assert value_at(found, point) == eval(repr(found), dict(point)) == expected
        assert eval(f"7 - {x} * {y}", dict(point)) == 7 - a * b
        if int(y) > 0:
            assert x * y // y == x and x * y % y == 0


def test_nothing_follows_from_the_example_alone():
    assert T != 37 and T - T == 0 and type(T - T) is int and {37: "met"}.get(T) is None
    assert (2 * T + 2) % 4 and not (8 * T) % 4
    with pytest.raises(Inexact):
        (T - 1) // 4


@pytest.mark.parametrize(
    "formula",
    ["B * T", "64 * B * (T - 1)", "4 * B * T * T", "T + 16", "2 * T - 1", "-T", "B + T", "B * T + 1"],
)
def test_three_samples_give_a_formula(formula):
    fitter = Fitter(SAMPLES[:3])
    assert repr(fitter.fit([eval(formula, dict(x)) for x in SAMPLES[:3]])) == formula


@pytest.mark.parametrize("formula", ["(T + 1) // 2", "(T - 3) // 2 + 1", "3 * (T // 4)", "4 - T % 4"])
def test_a_rounded_quotient_gets_a_name(formula):
    fitter = Fitter(SAMPLES)
    found = fitter.fit([eval(formula, dict(x)) for x in SAMPLES], may_derive=True)
    for point in ({"B": 1, "T": length} for length in range(9, 200)):
        derived = {name: eval(text, dict(point)) for name, text in fitter.derived.items()}
        assert found.at(point | derived) == eval(formula, point)


def test_what_follows_no_formula_gets_none():
    assert Fitter(SAMPLES).fit([3, 1, 4, 1, 5, 9, 2, 6], may_derive=True) is None


@pytest.mark.parametrize(
    "typed",
    [
        "B=1..8,T=17..256",
        " t = 17-256, b = 1-8 ",
        "batch_size=1..8 seq-len=17..256",
        "B: 1 to 8; T: 17\u2013256,",
        {"B": [1, 8], "T": range(17, 257)},
        {"B": "1..8", "T": (17, 256)},
    ],
    ids=repr,
)
def test_ranges_are_read_as_people_type_them(typed):
    assert ranges_text(parse_ranges(typed)) == "B=1..8,T=17..256"


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("T=256", "each size's range"),
        ("T=256..17", "at least two values"),
        ("T=0..8", "start at 1"),
        ("T=1..8,t=2..9", "twice"),
        ("frames=1..8", "capital letters"),
        (7, "each size's range"),
    ],
)
def test_a_bad_range_is_refused_with_its_cause(typed, reason):
    with pytest.raises(FlatstepError, match=f"sizes = .*{reason}"):
        validate_settings({"model": "llama3_tiny", "sizes": typed}, "Bad setting")
