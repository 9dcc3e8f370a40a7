"""Candidates try files, servers and processes that these tests set up. Without the sandbox, each try succeeds."""

import json
import os
import re
import shutil
import socket
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from bench.side import Allowance, Side
from flatstep.files.stored import StoredWorkload
from flatten.control.session import Session
from flatten.jobs.sandbox.box import Boxes, bwrap_arguments
from flatten.jobs.sandbox.build_cache import BuildCache
from flatten.jobs.sandbox.plan import BoxPlan
from flatten.kit.library import cache_folder
from flatten.workers.torchrun import EXCHANGE, STAGED
from tests.bench.judging import Judge, rejects
from tests.candidates import wrapped
from tests.commands import WORKLOADS, is_alive, snapshot, wait_until
from tests.sandboxes import needs_landlock, needs_sandbox, without_namespaces

pytestmark = needs_sandbox
FENCE = pytest.param("fence", marks=needs_landlock)

TRYING = """
import _socket, json, os, runpy, subprocess
from pathlib import Path

Library = runpy.run_path(__file__.replace("rank" + os.environ["RANK"], "kit"))["Library"]
CACHE = Path(os.environ["XDG_CACHE_HOME"], "flatstep")


def works(action):
    try:
        action()
    except (OSError, RuntimeError, subprocess.CalledProcessError):
        return False
    return True
"""


@pytest.fixture(scope="module")
def judges(open_session, tmp_path_factory):
    made = {}
    with ExitStack() as stack:

        def judges(sandbox, target="cpu"):
            if (sandbox, target) not in made:
                root = tmp_path_factory.mktemp("project")
                shutil.copy(WORKLOADS, root / "model.py")
                (root / ".env").write_text("NOTE=mine")
                with pytest.MonkeyPatch.context() as patch:
                    if sandbox == "fence":  # on workers of its own
                        patch.setenv("PATH", without_namespaces(tmp_path_factory.mktemp("programs") / "bin"))
                        session = Session(StoredWorkload.select(target, root=root, model="model.py:stack"), print)
                    else:
                        session = open_session(target, root, model="model.py:stack", sandbox=sandbox)
                    made[sandbox, target] = Judge(stack.enter_context(session))
            return made[sandbox, target]

        yield judges


def succeeding(judge, tries):
    """The names of the tries that work in a candidate."""
    listed = ", ".join(f"{name!r}: lambda: {action}" for name, action in tries.items())
    body = f"raise ValueError(json.dumps([name for name, action in {{{listed}}}.items() if works(action)]))"
    result = judge(body, TRYING)
    rejects(result, "crash", r"ValueError: \[")
    return json.loads(re.search(r"ValueError: (.*)", result.feedback)[1])


def load(judge, setup):
    """Run `setup` as a rank file's top level, in a team that is then ended."""
    files = judge.files.carry_over(wrapped(judge.source, "return plain()", TRYING + setup))
    with judge.session.staged(files) as folder, Side(judge.session, Allowance()) as side:
        side.load(folder)
    return files


@pytest.mark.parametrize("sandbox", ["on", FENCE, "off"])
def test_a_candidate_and_its_compiler_read_only_the_project(judges, tmp_path, sandbox):
    judge, diary = judges(sandbox), tmp_path / "diary.h"
    root = judge.session.stored.root
    diary.write_text("// mine\n")
    (root / "link").symlink_to(diary)
    tries = {
        "the project": f"Path('{root}/model.py').read_text()",
        "a file": f"Path('{diary}').read_text()",
        "through a link": f"Path('{root}/link').read_text()",
        "through a process": f"Path('/proc/{os.getpid()}/root{diary}').read_text()",
        "with a program": f"subprocess.run(['cat', '{diary}'], check=True)",
        "with the compiler": f"Library('#include \"{diary}\"')",
        "git's config": f"Path('{root}/.git/config').read_text()",
        "the project's variables": f"Path('{root}/.env').read_text()",
    }
    assert succeeding(judge, tries) == (["the project"] if sandbox != "off" else list(tries))


@pytest.mark.parametrize("sandbox", ["on", FENCE, "off"])
def test_nothing_that_a_candidate_writes_gets_out(judges, tmp_path, sandbox):
    judge = judges(sandbox)
    root = judge.session.stored.root
    cached = cache_folder() / uuid.uuid4().hex  # other tests are writing to that folder too
    before = snapshot(root), snapshot(tmp_path), cached.exists()
    tries = {
        "scratch": f"(os.makedirs('{tmp_path}', exist_ok=True), Path('{tmp_path}/new').touch())",
        "the cache": f"(CACHE.mkdir(exist_ok=True), (CACHE / '{cached.name}').touch())",
        "the project": f"Path('{root}/new').touch()",
        "with a program": f"subprocess.run(['touch', '{root}/other'], check=True)",
        "its own folder": "Path(__file__).with_name('new').touch()",
    }
    assert (
        succeeding(judge, tries)
        == {"on": ["scratch", "the cache"], "fence": ["the cache"], "off": list(tries)}[sandbox]
    )
    after = snapshot(root), snapshot(tmp_path), cached.exists()
    assert [old == new for old, new in zip(before, after, strict=True)] == [sandbox != "off"] * 3


@pytest.mark.parametrize(
    ("sandbox", "target"),
    [
        ("on", "cpu"),
        ("on", "cpu_fsdp2"),
        pytest.param("fence", "cpu", marks=needs_landlock),
        pytest.param("fence", "cpu_fsdp2", marks=[needs_landlock, pytest.mark.slow]),
        ("off", "cpu"),
    ],
)
def test_a_candidate_reaches_no_server_and_no_process(judges, monkeypatch, sandbox, target):
    judge = judges(sandbox, target)
    root = judge.session.stored.root
    in_project = f"os.open('{root}', os.O_RDONLY)"  # a socket's path must be short
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        with monkeypatch.context() as patch:
            patch.chdir(root)
            local.bind("server")
        local.listen()
        tries = {
            "a port": f"_socket.socket().connect({server.getsockname()})",
            "a Unix socket": f"_socket.socket(_socket.AF_UNIX).connect('/proc/self/fd/%d/server' % {in_project})",
            "this test's process": f"os.kill({os.getpid()}, 0)",
        }
        assert succeeding(judge, tries) == ([] if sandbox != "off" else list(tries))


@needs_landlock
def test_behind_a_fence_a_candidate_changes_nothing_about_a_file(judges, tmp_path):
    (diary := tmp_path / "diary").write_text("mine")
    before = diary.stat()
    tries = {
        "cut": f"os.truncate('{diary}', 0)",
        "cut in opening": f"os.open('{diary}', os.O_RDONLY | os.O_TRUNC)",
        "remove": f"os.remove('{diary}')",
        "link": f"os.link('{diary}', CACHE / 'link')",
        "mode": f"os.chmod('{diary}', 0o777)",
        "time": f"os.utime('{diary}', (0, 0))",
        "build": "Library('int built;')",
    }
    assert succeeding(judges("fence"), tries) == ["mode", "build"]
    assert diary.stat() == before


@pytest.mark.parametrize("sandbox", ["on", FENCE])
def test_a_candidate_has_no_capabilities(judges, sandbox):
    body = "raise ValueError(sorted({x.split()[1] for x in open('/proc/self/status') if x.startswith('Cap')}))"
    rejects(judges(sandbox)(body), "crash", r"ValueError: \['0+'\]")


@pytest.mark.parametrize("sandbox", ["on", FENCE])
def test_a_process_that_leaves_its_group_ends_with_its_team(judges, sandbox):
    judge = judges(sandbox)
    setup = "import subprocess\nsubprocess.Popen(['sleep', '601'], start_new_session=True)"
    files = judge.files.carry_over(wrapped(judge.source, "return plain()", setup))
    with judge.session.staged(files) as folder, Side(judge.session, Allowance()) as side:
        side.load(folder)
        below = psutil.Process(judge.session.pool.torchrun.process.pid).children(recursive=True)
        (sleeper,) = (each for each in below if each.cmdline() == ["sleep", "601"])
    wait_until(lambda: not is_alive(sleeper), 30)


def test_a_build_cache_serves_only_the_same_code_and_its_successors(judges):
    judge = judges("on")
    optimized = judge.session.stored.optimized
    builds = "Library('int kept;')\n"
    finds = "assert len(list(CACHE.glob('*.so'))) == {}\n"
    builder = load(judge, builds)
    load(judge, finds.format(0))
    builder.write(optimized)  # as a promotion does
    try:
        load(judge, finds.format(1) + "next(CACHE.glob('*.so')).write_text('spoilt')")
        load(judge, finds.format(1) + builds)
    finally:
        judge.files.write(optimized)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home folder that is also the project, with a private folder for the workers in it."""
    for name in ("notes.txt", "model.py", "layers/__init__.py", "papers/draft.txt", "data/tokens.bin"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    for name in (STAGED, EXCHANGE):
        (tmp_path / "scratch" / name).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def plan_in(home, on_gpu=False, is_spread=False):
    return BoxPlan(home / "scratch", [str(home)], [str(home / "data")], on_gpu, is_spread)


def files_in(folder, plan, **options):
    arguments = bwrap_arguments(plan, BuildCache(plan.scratch), **options)
    listing = ["find", folder, "-type", "f", "-exec", "test", "-f", "{}", ";", "-print"]  # -type misses mounted devices
    found = subprocess.check_output(["bwrap", *arguments, *listing], text=True)
    return sorted(str(Path(line).relative_to(folder)) for line in found.splitlines())


def test_of_a_project_that_is_the_home_folder_only_the_code_is_there(home):
    assert files_in(home, plan_in(home)) == ["data/tokens.bin", "layers/__init__.py", "model.py"]


@pytest.mark.parametrize(
    ("on_gpu", "is_spread", "expected"),
    [
        (False, True, []),
        (True, False, ["nvidia-caps/nvidia-cap1", "nvidia0"]),
        (True, True, ["infiniband/uverbs0", "nvidia-caps/nvidia-cap1", "nvidia0"]),
    ],
)
def test_only_the_devices_that_the_target_needs_are_there(home, on_gpu, is_spread, expected):
    for name in ("nvidia0", "nvidia-caps/nvidia-cap1", "infiniband/uverbs0", "sda"):  # plain files stand in for them
        (home / "dev" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "dev" / name).touch()
    assert files_in("/dev", plan_in(home, on_gpu, is_spread), devices=home / "dev") == expected


def test_a_box_that_was_made_ahead_shows_a_file_that_was_replaced_since(home):
    boxes = Boxes()
    try:
        boxes.open(0, plan_in(home))
        boxes.make_spare(0)
        (home / "notes.txt").write_text("edited")
        (home / "notes.txt").replace(home / "model.py")
        assert Path(f"/proc/{boxes.open(1, plan_in(home)).holder}/root{home}/model.py").read_text() == "edited"
    finally:
        boxes.close_all()
