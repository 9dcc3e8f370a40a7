"""Scripts whose model is parallel already, under torchrun."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from flatstep.training.attaching.block_mesh import ELSEWHERE
from tests.commands import call, free_port
from tests.scripts import assert_the_parallel_example_works, environment, report

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
MODELS = ["dtensors", "own_collectives", "context_parallel", "autocast"]
# What happens to rank 1, with the number of flat calls on both ranks, and what rank 1 says.
MISHAPS = {
    "changed_value": (10, "model.scale is 0.5"),
    "own_number": (10, "The argument `1` is 0, and was 1"),
    "new_hook": (10, "forward hook of model.up"),
    "failed_branch": (10, "reads a value that was False"),
    "unusual_backward": (10, "runs under autocast"),
    "other_settings": (11, None),
    "no_room": (11, "does not fit in memory"),
    "no_file": (0, None),
    "other_file": (0, "different rank files"),
}


def two_ranks(*cases, cwd):
    return report(HERE / "two_ranks_script.py", *cases, cwd=cwd, ranks=2)


@pytest.mark.parametrize(
    ("flags", "ranks", "target"),
    [
        ("--tp 2 --fsdp 2 --dtype bfloat16", 4, "cpu_tp2"),
        ("--pp 2 --layers 2", 2, "cpu"),
        ("--pp 2 --tp 2", 4, "cpu_tp2"),
        ("--cp 2", 2, "cpu_cp2"),
        pytest.param("--tp 2 --fsdp 2", 4, "cpu_tp2", marks=pytest.mark.exhaustive),
        pytest.param("--tp 2 --cp 2", 4, "cpu_tp2_cp2", marks=pytest.mark.exhaustive),
        pytest.param("--pp 2 --fsdp 2", 4, "cpu", marks=pytest.mark.exhaustive),
    ],
)
def test_each_rank_ends_on_eagers_state_and_resumes(tmp_path, open_session, flags, ranks, target):
    assert_the_parallel_example_works(open_session, tmp_path, flags, ranks, target)


@pytest.fixture(scope="module")
def project(tmp_path_factory, optimize):
    root = tmp_path_factory.mktemp("two_ranks")
    recording = two_ranks("ordinary", "guarded", "own_number", *MODELS, cwd=root)
    assert all(each["is_equal"] and not each["said"] for ranks in recording.values() for each in ranks), recording
    optimize(root, target="cpu_tp2")
    return root


@pytest.fixture(scope="module")
def outcomes(project):
    shutil.copytree(project / "targets", project / "other_file_root/targets")
    with (project / "other_file_root/targets/cpu_tp2/optimized_models/block_rank1.py").open("a") as file:
        file.write("NEWER = True\n")
    return two_ranks(*MODELS, *MISHAPS, "left_context", "under_ddp", cwd=project)


@pytest.mark.parametrize("case", MODELS)
def test_a_model_is_served_with_its_collectives(outcomes, case):
    assert [(each["is_equal"], each["flat"], each["said"]) for each in outcomes[case]] == [(True, 11, [])] * 2


@pytest.mark.parametrize("case", MISHAPS)
def test_what_happens_to_one_rank_holds_for_both(outcomes, case):
    (flat, words), (first, second) = MISHAPS[case], outcomes[case]
    assert first["is_equal"] and second["is_equal"]
    assert first["flat"] == second["flat"] == flat
    assert words in " ".join(second["said"]) if words else not second["said"]
    assert (ELSEWHERE in first["reasons"]) == (flat < 11 and case != "other_file")


def test_a_call_outside_context_parallel_is_eager(outcomes):
    for each in outcomes["left_context"]:
        assert (each["is_equal"], each["flat"]) == (True, 10) and "scaled_dot_product_attention" in each["said"][0]


def test_collectives_over_the_ranks_of_ddp_keep_a_model_eager(outcomes):
    for each in outcomes["under_ddp"]:
        assert (each["is_equal"], each["flat"]) == (True, 0) and "as SyncBatchNorm does" in each["said"][0]


def test_only_the_first_rank_records_a_model_that_was_attached_before_the_ranks_met(project):
    assert [file.name for file in project.glob("early/targets/cpu/*.toml")] == ["linear.toml"]


def test_no_mishap_of_one_rank_leaves_a_further_recording(project, outcomes):
    assert not list(project.glob("**/recordings/*_2"))


def test_a_rank_without_the_line_leaves_none_waiting(project):
    first, second = two_ranks("not_attached", cwd=project)["not_attached"]
    assert first["is_equal"] and second["is_equal"] and not first["flat"]
    assert "has not attached its model" in first["said"][0]


def test_a_file_that_is_wrong_on_one_rank_is_given_up_on_both(project, tmp_path):
    shutil.copytree(project / "targets", tmp_path / "targets")
    (tmp_path / "wrong_file_root").symlink_to(tmp_path)
    for file in tmp_path.glob("targets/*/optimized_models/block_rank*.py"):
        wrong = 'grads["up.bias"] = grads["up.bias"] * (1 + RANK)\n    return grads\n'
        file.write_text(file.read_text().replace("return grads\n", wrong, 1))
    first, second = two_ranks("wrong_file", cwd=tmp_path)["wrong_file"]
    assert first["is_equal"] and second["is_equal"] and first["flat"] <= 1 and not second["flat"]
    assert "differs from eager in gradient of up.bias" in second["said"][0]


def test_the_other_rank_ends_with_an_error_when_one_dies(project):
    """Without torchrun, which would end it anyway."""
    common = environment() | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command, options = (
        [sys.executable, HERE / "two_ranks_script.py", "death"],
        {"stderr": subprocess.PIPE, "text": True},
    )
    ranks = [subprocess.Popen(command, cwd=project, env=common | {"RANK": rank}, **options) for rank in "01"]
    try:
        said = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 0]
    assert "Training through" in said[0] and "RuntimeError" in said[0] and "by peer" in said[0]


def test_the_loop_finds_the_target_and_judges_with_its_ranks(warm, project, tmp_path):
    shutil.copytree(project / "targets", tmp_path / "targets")
    done = call("flatstep", "loop", "--name", "block", "--llm", "none", "--promote-runs", 1, cwd=tmp_path)
    assert done.returncode == 0 and "mismatch" not in done.stdout, done.stdout + done.stderr
    assert "block on cpu_tp2" in done.stdout + done.stderr and "Byte-equal" in done.stdout
    done = call("flatstep", "compare", "--name", "block", "--modes", "eager,optimized", "--steps", 2, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
