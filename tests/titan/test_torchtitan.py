"""torchtitan's own trainer, on gloo. `make test-torchtitan` installs it."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.scripts import optimized, script

pytestmark = [pytest.mark.exhaustive, pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan")]

TRAIN = Path(__file__).with_name("train.py")


@pytest.mark.parametrize(
    ("kind", "target", "calls"),
    [("llama", "cpu_tp2", 12), ("moe", "cpu_tp2_dp2", 12), ("pipeline", "cpu_tp2", 49), ("context", "cpu_tp2_cp2", 12)],
)
def test_a_debug_recipe_ends_on_eagers_state_and_resumes(tmp_path, open_session, kind, target, calls):
    """A pipeline makes one more call than it has microbatches, to learn the shapes."""

    def train(folder, steps, mode):
        return script(TRAIN, kind, folder, steps, cwd=tmp_path, ranks=4, mode=mode)[:3]

    expected = train("plain", 12, "off")[0]
    assert train("recording", 12, "on") == (expected, 0, calls)
    optimized(open_session, tmp_path, rewrite=True, target=target)
    assert train("flat", 12, "strict") == (expected, calls - 1, 1)
    shutil.copytree(tmp_path / "flat", tmp_path / "resumed")
    assert train("resumed", 24, "strict") == (train("plain", 24, "off")[0], calls - 1, 1)
