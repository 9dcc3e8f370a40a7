"""How `make card` runs its parts. Small commands stand in for them."""

import ast
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.commands import PROJECT, is_alive, wait_until

HANG = "import time; time.sleep(600)"


@pytest.fixture
def card_py(monkeypatch):
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")
    return importlib.import_module("card")


@pytest.fixture
def part(card_py):
    return lambda name, code="", limit_s=600, **more: card_py.Part(name, [sys.executable, "-c", code], limit_s, **more)


@pytest.fixture
def call(card_py, tmp_path):
    """Makes a call as on a fresh machine. Returns whether it passed, and the outcomes of the parts that it ran."""

    def call(parts, *names, seconds=6000, out=tmp_path / "results"):
        with tempfile.TemporaryDirectory() as work:
            has_passed = card_py.Visit(parts, tmp_path / "results", out, Path(work), seconds).run(names, {})
        progress = json.loads((out / "progress.json").read_text())
        return has_passed, {
            name: x["outcome"] for name, x in progress["parts"].items() if x["call"] == progress["calls"]
        }

    return call


def test_a_part_that_fails_or_hangs_stops_no_other_and_is_repeated_only_by_name(call, part, tmp_path, capsys):
    parts = [part("bad", "raise SystemExit('no luck')"), part("hangs", HANG, 0.2), part("good", "print('fine')")]
    assert call(parts) == (False, {"bad": "failed", "hangs": "timed out", "good": "passed"})
    printed = capsys.readouterr().out
    assert printed.index("no luck") < printed.index("== hangs") and "fine" in printed
    assert printed == (tmp_path / "results/call-01.log").read_text()
    assert call([*parts, part("new")]) == (True, {"new": "passed"})
    assert call(parts, "bad") == (False, {"bad": "failed"})


def test_a_fresh_machine_goes_on_from_three_files(call, part, tmp_path, capsys):
    opening = part("machine", is_essential=True)
    writes = part("writes", "import os; os.makedirs('a/empty'); open('a/file', 'w').write('kept')")
    reads = part("reads", "import os; assert open('a/file').read() == 'kept' and os.listdir('a/empty') == []", 10**6)
    assert call([opening, writes, reads], out=tmp_path / "out")[1] == {"machine": "passed", "writes": "passed"}
    assert capsys.readouterr().out.endswith("name the parts: reads\n")
    files = shutil.copytree(tmp_path / "out", tmp_path / "results").iterdir()
    assert sorted(file.name for file in files) == ["call-01.log", "call-01.tar.gz", "progress.json"]
    assert call([opening, writes, reads])[1] == {"machine": "passed", "reads": "passed"}


def test_a_part_that_the_calls_end_cuts_short_gets_one_whole_call_and_no_more(call, part, card_py, monkeypatch):
    parts = [part("quick"), part("long", HANG, 10**6, least_s=-(10**6)), part("last")]
    # As if each part took all the time that it is given, unless it ends by itself.
    monkeypatch.setattr(card_py.Visit, "_status_of", lambda _, command, *rest: None if HANG in command else 0)
    assert call(parts, seconds=60) == (True, {"quick": "passed", "long": "cut short"})
    assert call(parts, seconds=60) == (False, {"long": "timed out"})
    assert call(parts, seconds=60) == (True, {"last": "passed"})


def test_with_no_card_nothing_else_counts_as_tried(call, part):
    assert call([part("machine", "exit(1)", is_essential=True), part("next")]) == (False, {"machine": "failed"})
    assert call([part("machine", is_essential=True), part("next")])[1] == {"machine": "passed", "next": "passed"}


def test_what_a_part_leaves_running_ends_with_it(call, part, tmp_path):
    child = f"subprocess.Popen([sys.executable, '-c', {HANG!r}])"
    deaf = "import signal, subprocess, sys; signal.signal(signal.SIGINT, signal.SIG_IGN)"
    call([part("parent", f"{deaf}; print({child}.pid)")])
    pid = int(json.loads((tmp_path / "results/progress.json").read_text())["parts"]["parent"]["said"])
    wait_until(lambda: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)))


def test_the_first_call_has_more_than_half_its_time_for_the_loop_on_llama3_1b(card_py):
    before = card_py.PARTS[: [each.name for each in card_py.PARTS].index("llama3_1b")]
    assert sum(each.limit_s + 12 for each in before) < 8 * 60 / 2  # with the time that it takes to stop one


def test_a_machine_with_no_git_and_no_network_gets_what_the_folder_of_wheels_has(card_py, tmp_path, monkeypatch):
    (folder := tmp_path / "wheels/{}.{}".format(*sys.version_info)).mkdir(parents=True)
    with zipfile.ZipFile(folder / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "")
    shutil.copyfile(shutil.which("git"), folder.parent / "git")
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    environment = card_py.environment_with(folder.parent, tmp_path)
    code = "import carried, git; git.Repo.init('new')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "new/.git").is_dir()


@pytest.mark.parametrize("script", ["card", "card_visit", "card_machine", "card_reference"])
def test_the_runner_and_the_reference_data_need_nothing_but_torch(script):
    nodes = list(ast.walk(ast.parse((PROJECT / f"benchmarks/{script}.py").read_text())))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    assert {name.partition(".")[0] for name in modules} <= {*sys.stdlib_module_names, "torch", "card_visit"}
