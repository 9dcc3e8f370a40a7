import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from agent import Exhausted, FlatstepError, Optimizer
from agent.llm.templates import PROMPTS
from agent.log.run_log import RunLog
from bench.result import BYTE_EQUAL
from tests.agent.patches import FILE, RIGHT, WRONG, patch
from tests.candidates import SLEEP
from tests.commands import HANG, call, git, hanging_worker, is_alive, run, snapshot, wait_until
from tests.llm_server import Partial, Status, prompt_of, scripted_server


@pytest.fixture(scope="module")
def finished(template, tmp_path_factory):
    """The root and the output of a whole run: no patch, a wrong one, a cut-off, and the right one."""
    root = shutil.copytree(template, tmp_path_factory.mktemp("finished") / "root")
    script = ["Use dummy-key-for-tests.", WRONG, Partial(RIGHT, "cut_off"), RIGHT]
    with scripted_server(*script) as (address, _):
        flags = ["--llm", "openai:m", "--base-url", address, "--no-rewrites", "--budget", 4, "--promote-runs", 1]
        process = run(
            "agent.loop",
            "--target",
            "cpu",
            *flags,
            cwd=root,
            env=os.environ | {"OPENAI_API_KEY": "dummy-key-for-tests"},
        )
    assert process.returncode == 0, process.stderr
    return root, process.stdout


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_a_wrong_patch_is_fed_back_and_a_right_one_committed(root, warm, provider):
    (root / "notes.txt").write_text("mine")
    git(root, "add", "notes.txt")
    incumbent, head = (root / FILE).read_text(), git(root, "rev-parse", "HEAD")
    with (
        scripted_server(WRONG, RIGHT) as (address, requests),
        Optimizer("cpu", root=root, llm=f"{provider}:m", base_url=address, rewrites=False) as optimizer,
    ):
        wrong = optimizer.step()
        assert (wrong.verdict, wrong.promoted, wrong.commit) == ("mismatch", False, None)
        assert (root / FILE).read_text() == incumbent
        right = optimizer.step()

    first, second = map(prompt_of, requests)

    for part in ((PROMPTS / "INSTRUCTIONS.md").read_text(), incumbent, "after_blocks_backward, 1 calls", "f32[6, 5]"):
        assert part in first
    assert wrong.feedback not in first and wrong.feedback in second and "+    return -loss, grads" in second

    assert (right.verdict, right.promoted, len(right.result.run_speedups)) == ("faster", True, 3)
    assert git(root, "rev-parse", "HEAD", "HEAD~").split() == [right.commit, head]
    header, _, code = git(root, "show", f"HEAD:{FILE}").partition("\n")
    assert header.startswith(f"# MFU: {right.mfu:.2f}% (promoted ")
    assert header.endswith(f"fingerprint: cpu) {right.speedup:.3f}x: stop sleeping")
    assert code == incumbent.replace(SLEEP, "").strip()
    assert git(root, "status", "--porcelain").splitlines() == ["A  notes.txt"]
    assert len(git(root, "worktree", "list").splitlines()) == 1


@pytest.mark.slow
def test_a_reply_calls_a_rewrite_after_its_own_edits(root, warm):
    rewrite = "REWRITE: direct_calls(functions=[after_blocks_backward])\n"
    replies = [WRONG + rewrite, "REWRITE: clean_up(speed=3)", "REWRITE: bucket_gathers", RIGHT + rewrite]
    with (
        scripted_server(*replies) as (address, _),
        Optimizer("cpu", root=root, llm="openai:m", base_url=address, rewrites=False, promote_runs=1) as optimizer,
    ):
        wrong, unknown, useless, right = optimizer.run(4)
        assert "+    return -loss" in optimizer.log.patch(1)
    assert (wrong.verdict, wrong.feedback[:43]) == ("mismatch", "With the edits before REWRITE: direct_calls")
    assert (unknown.verdict, useless.verdict) == ("bad_reply", "bad_reply")
    assert "takes functions, not speed" in unknown.feedback and "no fsdp" in useless.feedback
    functions = {each.partition("(")[0]: each for each in (root / FILE).read_text().split("\ndef ")}
    assert right.promoted and SLEEP not in functions["step"]
    assert "torch.mm(" in functions["after_blocks_backward"] and "aten.mm." in functions["blocks_backward"]


def test_the_terminal_has_a_line_an_attempt_and_a_closing_summary(finished):
    lines = finished[1].splitlines()
    assert "LLM: openai:m" in lines[0]
    attempts = [line.split()[:2] for line in lines if line[:3].strip().isdigit() and line[3:5] == "  "]
    assert attempts == [["1", "bad_reply"], ["2", "mismatch"], ["3", "bad_reply"], ["4", "faster"]]
    assert lines.count("     11 tokens in (3 cached), 7 out, price unknown") == 4
    assert "1 of 4 attempts promoted. In all, 44 tokens in (12 cached), 28 out, price unknown." in lines
    assert "--budget 4 is spent." in lines and "Measured afresh against eager:" in lines


def test_every_attempt_is_in_the_runs_folder_and_no_key_is(finished):
    root, output = finished
    (folder,) = (root / "runs").iterdir()
    files = snapshot(folder)
    assert sorted(path.name for path in files if path.parent.name == "002") == ["patch.diff", "prompt.md", "reply.md"]
    assert "cut off" in RunLog.open(folder).attempts[2].feedback
    assert "dummy-key" not in output and not any(b"dummy-key" in data for data in files.values())


def test_a_replay_needs_no_llm_and_leaves_the_branch_alone(finished, warm, tmp_path):
    (folder,) = (finished[0] / "runs").iterdir()
    before = snapshot(finished[0])
    process = call("agent.loop", "--replay", folder, "--json", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert [each["verdict"] for each in json.loads(process.stdout)["attempts"]] == [
        "bad_reply",
        "mismatch",
        "bad_reply",
        "faster",
    ]
    assert snapshot(finished[0]) == before and not list(tmp_path.iterdir())


def test_a_replay_without_the_bench_only_shows_the_run(finished, tmp_path):
    folder = shutil.copytree(next((finished[0] / "runs").iterdir()), tmp_path / "copy")
    shutil.rmtree(folder / "baseline")
    process = call("agent.loop", "--replay", folder, "--no-bench", cwd=tmp_path)
    assert process.returncode == 0 and "torchrun" not in process.stdout
    assert next(line for line in finished[1].splitlines() if line.startswith("  4  faster")) in process.stdout


@pytest.mark.slow
def test_a_replay_of_an_altered_patch_diverges(finished, warm, tmp_path):
    folder = shutil.copytree(next((finished[0] / "runs").iterdir()), tmp_path / "copy")
    file = folder / "attempts/002/patch.diff"
    file.write_text(file.read_text().replace("-loss", "+loss"))
    process = call("agent.loop", "--replay", folder, cwd=tmp_path)
    assert process.returncode == 1 and "attempt 2 gives other code" in process.stdout


@pytest.mark.slow
def test_a_run_that_a_wrong_key_stopped_resumes_with_its_budget(root, scripted_gate):
    with scripted_server(WRONG, Status(401), RIGHT) as (address, requests):
        flags = ["--llm", "anthropic:m", "--base-url", address, "--no-rewrites", "--budget", 2, "--promote-runs", 1]
        stopped = call("agent.loop", "--target", "cpu", *flags, cwd=root)
        assert stopped.returncode == 2 and "--resume" in stopped.stdout and "Traceback" not in stopped.stderr
        (folder,) = (root / "runs").iterdir()
        with (folder / "events.jsonl").open("a") as log:
            log.write('{"event": "propo')
        resumed = call("agent.loop", "--resume", f"runs/{folder.name}", "--llm", "anthropic:n", "--json", cwd=root)
    assert resumed.returncode == 0, resumed.stderr
    assert [each["verdict"] for each in json.loads(resumed.stdout)["attempts"]] == ["mismatch", "faster"]
    assert "negate the loss" in prompt_of(requests[-1])
    log = RunLog.open(folder)
    assert (len(log.attempts), log.choices.llm, log.choices.base_url) == (2, "anthropic:n", address)


@pytest.mark.parametrize(("last_event", "was_committed"), [("proposed", False), ("judged", False), ("judged", True)])
def test_a_resume_asks_for_no_reply_twice_and_doubles_no_promotion(
    finished, tmp_path, scripted_gate, last_event, was_committed
):
    root = shutil.copytree(finished[0], tmp_path / "root")
    (log,) = root.glob("runs/*/events.jsonl")
    lines = log.read_text().splitlines(keepends=True)
    last = max(number for number, line in enumerate(lines) if json.loads(line)["event"] == last_event)
    log.write_text("".join(lines[: last + 1]))
    commits = git(root, "rev-list", "--count", "HEAD")
    if not was_committed:
        git(root, "reset", "--hard", "HEAD~")
    with Optimizer.resume(log.parent, llm="command:false") as optimizer:
        optimizer.run(4 - optimizer.spent)
        assert [each.commit for each in optimizer.log.attempts] == [None, None, None, git(root, "rev-parse", "HEAD")]
    assert git(root, "rev-list", "--count", "HEAD") == commits
    assert (root / FILE).read_text().count("# MFU") == 1


@pytest.mark.slow
def test_rewrites_that_gain_too_little_are_carried_and_then_exhausted(tmp_path):
    optimizer = Optimizer("cpu", root=tmp_path, seq_len=8, promote_runs=1, min_speedup=50)
    assert len(optimizer.run(budget=1)) == 1, "with no LLM, the budget caps the rewrites"
    optimizer.run(budget=8)
    attempts = optimizer.log.attempts
    assert [each.verdict for each in attempts] == ["inconclusive"] * 3, "all at once, and then in two turns"
    assert attempts[1].idea == "clean up the graph; call ATen directly"
    assert attempts[2].idea.startswith("clean up the graph; call ATen directly; fuse pointwise chains; run matmuls")
    with pytest.raises(Exhausted):
        optimizer.step()
    with pytest.raises(FlatstepError, match="locked by process"):
        Optimizer("cpu", root=tmp_path)
    workers = psutil.Process(optimizer._session.pool.torchrun.process.pid).children(recursive=True)
    del optimizer
    assert not any(map(is_alive, workers)), "workers end with the object"


@pytest.mark.slow
def test_rewrites_do_not_count_towards_an_llms_budget_and_need_no_compiler(root, monkeypatch):
    shutil.rmtree(root / ".git")  # as if the target had been copied into a new folder
    monkeypatch.setenv("CXX", "no-such-compiler")
    with Optimizer("cpu", root=root, llm="command:echo nothing", promote_runs=1, min_speedup=50) as optimizer:
        *rewrites, reply = optimizer.run(budget=1)
        workers = psutil.Process(optimizer._session.pool.torchrun.process.pid).children(recursive=True)
    assert workers and not any(map(is_alive, workers))
    assert len(rewrites) == 1 and all(each.verdict in BYTE_EQUAL for each in rewrites)
    assert reply.verdict == "bad_reply"
    assert any("no C++ compiler" in getattr(event, "reason", "") for event in optimizer.log.events)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_no_worker_survives_the_controller(root, tmp_path, number, status):
    (root / "reply.md").write_text(patch("hang", SLEEP, f"    {HANG}\n"))
    before = snapshot(root / "targets")
    command = [sys.executable, "-m", "agent.loop", "--target", "cpu", "--llm", "command:cat reply.md", "--no-rewrites"]
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    with subprocess.Popen(
        command,
        cwd=root,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as controller:
        try:
            wait_until(lambda: hanging_worker(controller))
            workers = psutil.Process(controller.pid).children(recursive=True)
            controller.send_signal(number)
            assert controller.wait(60) == status
        finally:
            controller.kill()
        assert b"Traceback" not in controller.stderr.read()
    assert len(workers) >= 4
    wait_until(lambda: not any(map(is_alive, workers)), 60)
    assert snapshot(root / "targets") == before
    assert not list(temporary.glob("flatstep*"))
