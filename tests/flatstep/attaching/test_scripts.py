"""Whole scripts, run as a user would: once without the line, once to record, and once through the file."""

from pathlib import Path

import pytest

from tests.commands import PROJECT, call
from tests.scripts import script

GPT = [PROJECT / "examples/train_gpt.py", "--layers", 2, "--width", 32, "--batch-size", 2, "--steps", 12]


@pytest.mark.slow
def test_the_three_commands(warm, tmp_path):
    first = [*GPT, "--dropout", 0.1, "--accumulate", 2, "--save", "checkpoint.pt"]
    expected, _, eager, said = script(*first, cwd=tmp_path)
    assert eager == 24 and said.count("\n    flatstep loop\n") == 1 and "need no setting" in said
    done = call("flatstep", "loop", "--llm", "none", "--promote-runs", 1, cwd=tmp_path)
    assert done.returncode == 0 and "mismatch" not in done.stdout, done.stdout + done.stderr
    assert script(*first, cwd=tmp_path, mode="strict")[:3] == (expected, 24, 0)
    resumed = [*first[:-2], "--load", "checkpoint.pt"]
    assert script(*resumed, cwd=tmp_path)[:3] == (script(*resumed, cwd=tmp_path, mode="off")[0], 24, 0)
    (log,) = tmp_path.glob("runs/*/")
    for command in (["replay", log], ["compare", "--modes", "eager,optimized", "--steps", 2]):
        done = call("flatstep", *command, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("ranks", "dtype"),
    [
        (None, "float16"),
        pytest.param(2, "bfloat16", marks=pytest.mark.slow),
        pytest.param(4, "float32", marks=pytest.mark.slow),
    ],
)
def test_autocast_a_scaler_and_ddp(tmp_path, optimize, ranks, dtype):
    arguments = [*GPT, "--dtype", dtype, "--dropout", 0.1, "--bias", "--accumulate", 2, "--bucket-mb", 0.02]
    expected = script(*arguments, cwd=tmp_path, ranks=ranks, mode="off")[0]
    assert script(*arguments, cwd=tmp_path, ranks=ranks)[:3] == (expected, 0, 24)
    optimize(tmp_path)
    assert script(*arguments, cwd=tmp_path, ranks=ranks, mode="strict")[:3] == (expected, 24 - bool(ranks), bool(ranks))


@pytest.mark.slow
def test_fully_shard_on_two_ranks(tmp_path, optimize):
    file = Path(__file__).with_name("sharded_script.py")
    expected = script(file, cwd=tmp_path, ranks=2, mode="off")[0]
    assert script(file, cwd=tmp_path, ranks=2)[:3] == (expected, 0, 10)
    optimize(tmp_path, rewrite=True)
    assert script(file, cwd=tmp_path, ranks=2)[:3] == (expected, 10, 0)
