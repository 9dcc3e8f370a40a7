"""`flatstep try`, `flatstep bench --candidate` and `flatstep skill`, as a coding agent uses them."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import yaml

from agent.desk.orders import Setting
from agent.llm.templates import PROMPTS
from agent.log.run_log import RunLog
from bench.options import GateOptions
from flatstep.files.stored import StoredWorkload
from tests.agent.patches import FILE
from tests.candidates import SLEEP
from tests.commands import HANG, call, git, hanging_worker, is_alive, run, snapshot, wait_until


def keepers(root):
    found = [each for each in psutil.process_iter(["cmdline", "cwd"]) if each.info["cwd"] == str(root)]
    return [each for each in found if "agent.desk.keeper" in (each.info["cmdline"] or ())]


@pytest.fixture
def edited(root):
    text = (root / FILE).read_text()
    for name, old, new in [("right", SLEEP, ""), ("wrong", "return loss,", "return -loss,"), ("hangs", SLEEP, HANG)]:
        (root / f"{name}.py").write_text(text.replace(old, f"    {new}\n" if new == HANG else new))
    (root / "look.py").write_bytes("\ufeffprint('é', len(batch) > 0)\r\n".encode())
    yield root
    for keeper in keepers(root):  # which this test has started
        keeper.terminate()


def test_trials_promote_nothing_and_go_into_one_run(edited, warm):
    before = snapshot(edited / "targets")
    look = call("flatstep", "try", "--snippet", "look.py", cwd=edited)
    assert (look.returncode, look.stdout) == (0, "é True\n"), look.stderr
    for name, status, verdict in [("wrong", 1, "mismatch"), ("right", 0, "equal")]:
        process = call("flatstep", "try", "--candidate", f"{name}.py", "--json", cwd=edited)
        assert (process.returncode, json.loads(process.stdout)["verdict"]) == (status, verdict)
    assert json.loads(process.stdout)["speedup"] > 1 and snapshot(edited / "targets") == before
    (edited / "same.py").write_text((edited / FILE).read_text().rstrip())
    assert call("flatstep", "try", "--candidate", "same.py", cwd=edited).stdout.startswith("equal")
    (folder,) = edited.glob("runs/*")
    assert [each.idea for each in RunLog.open(folder).trials] == ["look.py", "wrong.py", "right.py", "same.py"]
    assert call("flatstep", "replay", folder, cwd=edited).returncode == 0


def test_the_keeper_gets_the_sandboxs_flags(root):
    stored = StoredWorkload.select("cpu", root=root, sandbox="on", sandbox_read=[root])
    sent = json.dumps(Setting.of(stored, GateOptions()).model_dump(mode="json"))
    assert Setting.model_validate(json.loads(sent)).stored == stored


@pytest.mark.parametrize(
    ("flags", "message"), [([], "Give --candidate, --snippet"), (["--snippet", "lost.py"], "Cannot read lost.py")]
)
def test_a_bad_command_starts_no_worker(root, flags, message):
    process = call("flatstep", "try", *flags, "--keep-warm", 60, cwd=root)
    assert process.returncode == 2 and message in process.stderr and not keepers(root)


@pytest.mark.slow
def test_commands_share_warm_workers_that_only_their_owner_reaches_and_that_end_by_themselves(edited, warm):
    def command(*words, keep_warm=120):
        process = run("flatstep", *words, "--promote-runs", 1, "--keep-warm", keep_warm, cwd=edited)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout + process.stderr

    first = command("try", "--brief")
    assert all(part in first for part in ("Starting torchrun", "The kernel kit", FILE, "blocks_backward, "))
    (keeper,) = keepers(edited)
    assert "Starting torchrun" not in command("bench", "--candidate", "right.py", "--promote", "--idea", "wake up")
    assert git(edited, "log", "-1", "--format=%s").endswith("wake up")
    (log,) = map(RunLog.open, edited.glob("runs/*"))
    assert [(each.source, each.promoted) for each in log.attempts] == [("command line", True)]
    assert not any(each.laddr and each.family != 1 for each in keeper.net_connections("all")), "it has no port"
    folders = [each for each in os.scandir(f"{os.environ['XDG_CACHE_HOME']}/flatstep") if "keeper" in each.name]
    assert {each.stat().st_mode & 0o777 for each in folders} == {0o700}

    assert call("flatstep", "loop", "--show-prompt", cwd=edited).returncode == 0, "an idle keeper holds no lock"
    assert call("flatstep", "replay", log.folder, cwd=edited).returncode == 0
    git(edited, "reset", "--hard", "HEAD~")
    assert "equal" in command("try", "--candidate", "right.py", keep_warm=3), "it notices other files"
    assert len(list(edited.glob("runs/*"))) == 2
    processes = [keeper, *keeper.children(recursive=True)]
    wait_until(lambda: not any(map(is_alive, processes)), 60)


@pytest.mark.slow
def test_ctrl_c_ends_the_work_and_its_workers(edited):
    command = [sys.executable, "-m", "flatstep", "try", "--candidate", "hangs.py", "--keep-warm", "120"]
    with subprocess.Popen(command, cwd=edited, stderr=subprocess.DEVNULL) as caller:
        try:
            wait_until(lambda: any(map(hanging_worker, keepers(edited))))
            processes = [*keepers(edited), *keepers(edited)[0].children(recursive=True)]
            caller.send_signal(signal.SIGTERM)
            assert caller.wait(60) == 130
        finally:
            caller.kill()
    wait_until(lambda: not any(map(is_alive, processes)), 60)


def test_the_skill_has_the_prompts_rules_and_replaces_no_edit(tmp_path):
    assert call("flatstep", "skill", cwd=tmp_path).returncode == 0
    ours, claudes = (tmp_path / each / "skills/flatstep/SKILL.md" for each in (".agents", ".claude"))
    _, front, body = ours.read_text().split("---\n", 2)
    fields = yaml.safe_load(front)
    assert fields["name"] == ours.parent.name and 0 < len(fields["description"]) <= 1024
    assert all((PROMPTS / name).read_text() in body for name in ("INSTRUCTIONS.md", "snippets.md"))
    claudes.write_text("my own")
    refused = call("flatstep", "skill", cwd=tmp_path)
    assert refused.returncode == 2 and "--force" in refused.stderr and claudes.read_text() == "my own"
    assert (
        call("flatstep", "skill", "--force", cwd=tmp_path).returncode == 0 and claudes.read_text() == ours.read_text()
    )
