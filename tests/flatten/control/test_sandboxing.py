"""`--sandbox auto|on|off`, where there can be a sandbox and where there cannot."""

import json
import os
import shutil

import pytest

from bench.gate import open_gate
from bench.result import BYTE_EQUAL
from flatstep.errors import FlatstepError
from flatstep.files.machines import Machines
from tests.bench.judging import OPTIONS
from tests.commands import PROJECT, WORKLOADS, run, workload
from tests.sandboxes import needs_sandbox

DENIED = "bwrap: No permissions to create a new namespace"
LLAMA = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LLAMA |= {"num_hidden_layers": 1, "vocab_size": 32}
READS = """
def reads():
    import os
    scale = {scale}
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).square().mean() * scale)
"""


def denying(folder):
    """A folder for PATH, whose bwrap fails as it does where user namespaces are not allowed."""
    folder.mkdir()
    (folder / "bwrap").write_text(f"#!/bin/sh\necho '{DENIED}' >&2\nexit 1\n")
    (folder / "bwrap").chmod(0o755)
    return folder


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["loop", "--target", "cpu", "--llm", "none"], DENIED),
        (["bench", "--target", "cpu"], "bubblewrap (bwrap) is not installed"),
        (["replay", PROJECT / "runs/example"], DENIED),
    ],
    ids=["loop", "bench", "replay"],
)
def test_on_refuses_with_the_cause_before_anything_is_made(tmp_path, command, cause):
    programs = denying(tmp_path / "bin")
    (programs / "git").symlink_to(shutil.which("git"))
    if cause != DENIED:
        (programs / "bwrap").unlink()
    process = run("flatstep", *command, "--sandbox", "on", cwd=tmp_path, env=os.environ | {"PATH": str(programs)})
    assert process.returncode == 2 and cause in process.stderr, process.stderr
    assert list(tmp_path.iterdir()) == [programs]


@pytest.mark.slow
def test_auto_says_once_that_there_is_none_and_goes_on(tmp_path):
    env = os.environ | {"PATH": f"{denying(tmp_path / 'bin')}{os.pathsep}{os.environ['PATH']}"}
    flags = ["--target", "cpu", "--model", workload("stack"), "--promote-runs", 1, "--json"]
    process = run("flatstep", "bench", *flags, cwd=tmp_path, env=env)
    assert json.loads(process.stdout)["verdict"] in BYTE_EQUAL, process.stderr
    assert process.stderr.count("there is no sandbox") == 1 and DENIED in process.stderr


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
    root, data, said = tmp_path / "project", tmp_path / "scale.txt", []
    root.mkdir()
    data.write_text("2")
    (root / "model.py").write_text(WORKLOADS.read_text() + READS.format(scale=scale.format(str(data))))
    with open_session("cpu", root, said.append, model="model.py:reads") as session:
        assert session.sandbox is None
    assert cause in said[-1] and "--sandbox-read" in said[-1]
    with open_session("cpu", root, model="model.py:reads", sandbox_read=[data]) as session:
        assert session.sandbox
    if cause == "fails in the sandbox":
        with (
            open_session("cpu", root, model="model.py:reads", sandbox="on") as session,
            pytest.raises(FlatstepError, match=r"(?s)--sandbox is on.*--sandbox-read.*scale\.txt"),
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
