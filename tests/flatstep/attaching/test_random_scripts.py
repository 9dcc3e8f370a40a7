"""The quick set of `tests.random_scripts`."""

from collections import Counter
from functools import partial

import pytest

from tests.random_scripts import MODELS, STEPS, Reversing, compare, forgetting_stops, make_file

pytestmark = pytest.mark.slow

SEEDS = range(50)


@pytest.mark.parametrize("kind", MODELS)
def test_a_script_ends_on_eagers_bytes(open_session, tmp_path, kind):
    make_file(kind, tmp_path, partial(open_session, "cpu"))
    assert bool(list(tmp_path.rglob("*_tape.json"))) == (kind is not Reversing)
    with forgetting_stops():
        assert compare(kind, None, tmp_path) == ("equal", STEPS)
        outcomes, flat_calls = zip(*(compare(kind, seed, tmp_path) for seed in SEEDS), strict=True)
    assert Counter(outcomes)["equal"] >= 0.9 * len(SEEDS) and sum(flat_calls) > len(SEEDS) * STEPS / 2
