import subprocess
import sys

import pytest

from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload
from flatten.store.repository import Repository
from tests.commands import git, wait_until
from tests.small_disk import run_on_small_disk


@pytest.fixture
def repository(tmp_path):
    repository = Repository(tmp_path, lambda _: None)
    repository.commit({tmp_path / name: b"old" for name in ("ours", "staged", "edited")}, "First")
    return repository


def test_outside_a_repository_one_is_made_and_that_is_said(tmp_path):
    said = []
    Repository(tmp_path / "new", said.append)
    assert (tmp_path / "new/.git").is_dir() and "Made a git repository" in said[0]


def test_a_commit_leaves_the_users_work_as_it_is(repository, tmp_path):
    for name in ("staged", "edited", "untracked"):
        (tmp_path / name).write_text("new")
    git(tmp_path, "add", "staged")
    before = git(tmp_path, "status", "--porcelain")
    commit = repository.commit({tmp_path / "ours": b"new", tmp_path / "a/b [1].py": b"new"}, "Second")
    assert git(tmp_path, "show", "--name-only", "--format=", commit).splitlines() == ["a/b [1].py", "ours"]
    assert git(tmp_path, "status", "--porcelain") == before


@pytest.mark.parametrize(
    ("script", "message"), [("echo not today; exit 1", "not today"), ("echo x >> ours; git add ours", "hook rewrote")]
)
def test_a_hook_that_fails_or_rewrites_puts_everything_back(repository, tmp_path, script, message):
    hook = tmp_path / ".git/hooks/pre-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(f"#!/bin/sh\n{script}\n")
    hook.chmod(0o755)
    with pytest.raises(FlatstepError, match=message):
        repository.commit({tmp_path / "ours": b"new", tmp_path / "added": b"new"}, "Second")
    assert git(tmp_path, "status", "--porcelain") == "" and git(tmp_path, "log", "--format=%s") == "First"


def test_a_commit_is_finished_even_if_its_caller_is_killed(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path / ".git"))
    hook = tmp_path / ".git/hooks/pre-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\ntouch .git/entered\nwhile [ ! -e .git/killed ]; do sleep 0.05; done\n")
    hook.chmod(0o755)
    program = "from pathlib import Path; from flatten.store.repository import Repository; top = Path.cwd()\n"
    program += "Repository(top, print).commit({top / 'ours': b'new', top / 'added': b'new'}, 'Second')"
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, stderr=subprocess.DEVNULL) as caller:
        wait_until((tmp_path / ".git/entered").exists)
        caller.kill()
    (tmp_path / ".git/killed").touch()
    wait_until(lambda: git(tmp_path, "log", "-1", "--format=%s") == "Second")
    assert [git(tmp_path, "show", f"HEAD:{name}") for name in ("ours", "added")] == ["new", "new"]


def test_commits_that_could_get_lost_are_refused_or_warned_of(repository, tmp_path):
    said = []
    git(tmp_path, "checkout", "--detach")
    repository.require_ready(said.append)
    assert "detached" in said[0]
    git(tmp_path, "bisect", "start")
    with pytest.raises(FlatstepError, match="middle of a bisect"):
        repository.require_ready(said.append)


def test_the_second_writer_is_told_who_holds_the_lock(repository, tmp_path):
    stored, other = (StoredWorkload.select(target, root=tmp_path) for target in ("cpu", "cpu_tp2"))
    with repository.lock(stored), repository.lock(other):
        second = Repository(tmp_path, print).lock(stored)
        with pytest.raises(FlatstepError, match=r"locked by process \d+"):
            second.__enter__()
    with repository.lock(stored):
        pass


def test_a_worktree_that_a_killed_run_left_is_replaced(repository, tmp_path):
    stored = StoredWorkload.select("cpu", root=tmp_path)
    abandoned = repository.worktree(stored)
    (abandoned.__enter__().path / "leftover").touch()
    with repository.worktree(stored) as worktree:
        assert not (worktree.path / "leftover").exists()
    assert len(git(tmp_path, "worktree", "list").splitlines()) == 1


@pytest.mark.parametrize(("pattern", "is_tracked"), [("targets/", False), ("/targets/cpu", False), ("targets/", True)])
def test_an_ignored_target_gets_a_repository_of_its_own_unless_it_is_tracked(tmp_path, pattern, is_tracked):
    stored, said = StoredWorkload.select("cpu", root=tmp_path), []
    first = {tmp_path / ".gitignore": pattern.encode()} | ({stored.folder / "old": b""} if is_tracked else {})
    head = Repository(tmp_path, lambda _: None).commit(first, "First")
    for text in (b"one", b"two"):
        commit = Repository.of(stored, said.append).commit({stored.folder / "file": text}, "Ours")
    assert git(tmp_path, "rev-parse", "HEAD") == (commit if is_tracked else head)
    assert git(stored.folder, "show", f"{commit}:./file") == "two" and not git(tmp_path, "status", "--porcelain")
    assert len(said) == (0 if is_tracked else 1)


def commits_too_much(top):
    repository = Repository(top, lambda _: None)
    repository.commit({top / "first": b"old", top / "second": b"old"}, "First")
    with pytest.raises(FlatstepError, match=r"Cannot write .*second: No space left"):
        repository.commit({top / "first": b"new", top / "second": bytes(2**23)}, "Second")
    assert git(top, "status", "--porcelain") == "" and git(top, "log", "--format=%s") == "First"


def test_a_full_disk_names_the_file_and_leaves_the_old_ones(tmp_path):
    run_on_small_disk(commits_too_much, tmp_path)
