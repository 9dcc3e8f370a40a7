"""`--sandbox auto|on|off`, where there can be a sandbox and where there cannot."""

import json

import pytest

from bench.gate import open_gate
from bench.result import BYTE_EQUAL
from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from tests.bench.judging import OPTIONS
from tests.commands import PROJECT, WORKLOADS, run, workload
from tests.sandboxes import DENIED, needs_sandbox, without_any_sandbox

LLAMA = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LLAMA |= {"num_hidden_layers": 1, "vocab_size": 32}
READS = """
def reads():
    import os
    scale = {scale}
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).square().mean() * scale)
"""


@pytest.mark.parametrize(
    "command",
    [
        ["loop", "--target", "cpu", "--llm", "command:touch asked"],
        ["loop", "--target", "cpu", "--llm", "none", "--sandbox", "on"],
        ["replay", PROJECT / "tests/released/runs/tiny"],
    ],
    ids=["patches", "on", "replay"],
)
def test_without_a_sandbox_a_command_stops_with_the_cause_before_anything_is_made(tmp_path, command):
    process = run("flatstep", *command, cwd=tmp_path, env=without_any_sandbox(tmp_path / "bin"))
    assert process.returncode == 2, process.stderr
    assert all(words in process.stderr for words in (DENIED, "Landlock", "--sandbox off")), process.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "bin"]


@pytest.mark.slow
def test_the_users_own_files_need_no_sandbox_and_a_candidate_does(tmp_path):
    env, flags = without_any_sandbox(tmp_path / "bin"), ["--target", "cpu", "--model", workload("stack")]
    process = run("flatstep", "bench", *flags, "--promote-runs", 1, "--json", cwd=tmp_path, env=env)
    assert json.loads(process.stdout)["verdict"] in BYTE_EQUAL, process.stderr
    process = run("flatstep", "bench", *flags, "--candidate", "targets/cpu/optimized_models", cwd=tmp_path, env=env)
    assert process.returncode == 2 and "--sandbox off" in process.stderr, process.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"sandbox": "yes"}, "'auto', 'on' or 'off'"), ({"sandbox_read": ["missing"]}, "there is no .*missing")],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(FlatstepError, match=message):
        Machines().taking(flags)


def test_a_runs_log_cannot_open_the_sandbox(tmp_path):
    logged = Machines.model_validate({"sandbox": "off", "sandbox_read": [str(tmp_path)]})
    assert Machines().taking(logged.model_dump()) == Machines()


@needs_sandbox
@pytest.mark.parametrize(
    ("scale", "cause"),
    [("float(open({0!r}).read())", "fails in the sandbox"), ("1 + os.path.exists({0!r})", "gives another loss")],
    ids=["fails", "differs"],
)
def test_a_workload_that_reads_outside_the_project_needs_the_file_named(open_session, tmp_path, scale, cause):
    root, data = tmp_path / "project", tmp_path / "scale.txt"
    root.mkdir()
    data.write_text("2")
    (root / "model.py").write_text(WORKLOADS.read_text() + READS.format(scale=scale.format(str(data))))
    with open_session("cpu", root, model="model.py:reads") as session:
        assert session.sandbox is None
        with pytest.raises(FlatstepError, match=rf"(?s){cause}.*--sandbox-read"):
            session.require_sandbox()
    with open_session("cpu", root, model="model.py:reads", sandbox_read=[data]) as session:
        assert session.sandbox
    if cause == "fails in the sandbox":
        with (
            open_session("cpu", root, model="model.py:reads", sandbox="on") as session,
            pytest.raises(FlatstepError, match=r"(?s)no sandbox.*--sandbox-read.*scale\.txt"),
        ):
            open_gate(session, OPTIONS)


@needs_sandbox
def test_a_model_in_the_hubs_cache_can_be_read(open_session, tmp_path):
    folder = tmp_path / "hub/models--small"
    (folder / "snapshots/main").mkdir(parents=True)
    (folder / "blobs").mkdir()
    (folder / "blobs/first").write_text(json.dumps(LLAMA))
    (folder / "snapshots/main/config.json").symlink_to("../../blobs/first")
    (tmp_path / "project").mkdir()
    with open_session("cpu", tmp_path / "project", model=f"hf:{folder}/snapshots/main", sandbox="on") as session:
        assert session.sandbox


@needs_sandbox
def test_what_the_workload_builds_is_built_once(open_session, tmp_path):
    scale = "_count_builds()"
    counting = """
def _count_builds():
    from flatten.kit.library import cached
    made = []
    cached(["the workload's own"], ".txt", lambda path: made.append(path.write_text("built")))
    Stack.was_built = bool(made)
    return 1


Stack.has_built = lambda self: self.was_built
"""
    (tmp_path / "model.py").write_text(WORKLOADS.read_text() + READS.format(scale=scale) + counting)
    with (
        open_session("cpu", tmp_path, model="model.py:reads", sandbox="on") as session,
        session.start_rank("bench.worker.side:SideJob") as team,
    ):
        assert team.call("rank.model.has_built") == [False]
