"""What would make a commit fail is found when a workload is opened, before any worker starts."""

import shlex
import subprocess

import pytest

from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload
from flatten.control.session import Session
from flatten.store import git_checks
from flatten.store.repository import Repository
from tests.commands import git, snapshot


@pytest.fixture
def stored(tmp_path):
    root = tmp_path / "my project"
    Repository(root, lambda _: None).commit({root / "src/train.py": b"", root / "docs/notes": b""}, "First")
    return StoredWorkload.select("cpu", root=root)


def complaint(stored):
    said = []
    with pytest.raises(FlatstepError) as error, Session(stored, said.append):
        pass
    assert not said, "nothing has started"
    return str(error.value)


def follow_advice(message):
    subprocess.run(shlex.split(message.rpartition(": ")[2]), check=True)


def commit(stored):
    repository = Repository.of(stored, print)
    repository.require_ready(print)
    file = stored.optimized / f"{stored.name}_rank0.py"
    with repository.worktree(stored) as worktree:
        copy = worktree.path / file.relative_to(repository.top)
        copy.parent.mkdir(parents=True)
        copy.touch()
        worktree.stage(copy)
    return repository.commit({file: b"new"}, "Second")


def test_a_repository_of_another_user(stored, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")  # git's own switch, since chown takes root
    assert "safe.directory" in complaint(stored)


@pytest.mark.parametrize("lock", ["index.lock", "HEAD.lock", "{branch}.lock"])
def test_a_lock_that_git_left_behind(stored, monkeypatch, lock):
    monkeypatch.setattr(git_checks, "_LOCK_WAIT_S", 0)
    file = stored.root / ".git" / lock.format(branch=git(stored.root, "symbolic-ref", "HEAD"))
    file.touch()
    message = complaint(stored)
    assert str(file) in message and file.exists()
    follow_advice(message)
    assert commit(stored) == git(stored.root, "rev-parse", "HEAD")


@pytest.mark.parametrize("mode", ["--cone", "--no-cone"])
def test_a_sparse_checkout_that_leaves_the_target_out(stored, mode):
    git(stored.root, "sparse-checkout", "set", mode, "src")
    message = complaint(stored)
    assert "leaves out targets/cpu" in message
    follow_advice(message)
    assert commit(stored) == git(stored.root, "rev-parse", "HEAD")


def test_signing_is_tried_first_and_leaves_no_trace(stored, tmp_path):
    signer = tmp_path / "signer"
    signer.write_text("#!/bin/sh\ncat > /dev/null; exit 1\n")
    signer.chmod(0o755)
    git(stored.root, "config", "commit.gpgsign", "true")
    git(stored.root, "config", "gpg.program", signer)
    assert "cannot sign a commit" in complaint(stored)

    signer.write_text("#!/bin/sh\ncat > /dev/null; printf '\\n[GNUPG:] SIG_CREATED \\n' >&2; echo signed\n")
    before = snapshot(stored.root / ".git/objects")
    Repository.of(stored, print).require_ready(print)
    assert snapshot(stored.root / ".git/objects") == before
    assert "gpgsig signed" in git(stored.root, "cat-file", "commit", commit(stored))
