"""What would make git refuse a commit, found before any work is done. No check changes the repository."""

import shlex
import tempfile
import time
from pathlib import Path
from typing import Any

import git

from flatstep.errors import FlatstepError
from flatstep.files.rank_files import rank_file_name
from flatstep.files.stored import StoredWorkload
from flatstep.files.writing import write_files
from flatten.store.transaction import identity

_LOCK_WAIT_S = 2.0  # an editor that asks git for the status holds the index for a moment
_SIGNING_WAIT_S = 120  # a key may ask for its passphrase, or for a touch


def require_usable(repo: git.Repo) -> None:
    """GitPython opens repositories that git refuses, such as another user's. git's words name the cure."""
    if complaint := _complaint(repo, "rev-parse", "--git-dir"):
        raise FlatstepError(f"git refuses to work in {repo.working_dir}.\n{complaint}")


def require_unlocked(repo: git.Repo) -> None:
    branch = repo.git.symbolic_ref("--quiet", "HEAD", with_exceptions=False)
    locks = [Path(repo.git_dir, "index.lock"), Path(repo.git_dir, "HEAD.lock")]
    locks += [Path(repo.common_dir, f"{branch}.lock")] if branch else []
    end = time.monotonic() + _LOCK_WAIT_S
    while lock := next(filter(Path.exists, locks), None):
        if time.monotonic() > end:
            raise FlatstepError(
                f"git cannot commit while {lock} exists. If a git command is running there, let it finish. "
                f"If none is, one has crashed and left the file behind. Then remove it: rm {shlex.quote(str(lock))}"
            )
        time.sleep(0.05)


def require_signing(repo: git.Repo) -> None:
    """Signs a commit that is thrown away, with no terminal, as a promotion would."""
    if not _is_set(repo, "commit.gpgsign"):
        return
    with tempfile.TemporaryDirectory(prefix="flatstep-signing-") as scratch:
        env = identity(repo.git) | {"GIT_OBJECT_DIRECTORY": scratch, "GIT_INDEX_FILE": f"{scratch}/index"}
        arguments = ("commit-tree", "--gpg-sign", "-m", "flatstep's test of signing", repo.git.write_tree(env=env))
        complaint = _complaint(repo, *arguments, env=env, start_new_session=True, kill_after_timeout=_SIGNING_WAIT_S)
    if complaint:
        raise FlatstepError(
            f"commit.gpgsign is set, and git cannot sign a commit in {repo.working_dir}.\n{complaint}\n"
            "flatstep commits with no terminal, so unlock the key in its agent first. "
            "Or stop signing in this repository: git config commit.gpgsign false"
        )


def require_checked_out(repo: git.Repo, stored: StoredWorkload) -> None:
    """A sparse checkout that leaves the workload out may also hide optimized files, which flattening would replace."""
    if not _is_set(repo, "core.sparseCheckout"):
        return
    top, file = Path(repo.working_dir).resolve(), rank_file_name(stored.name, 0)
    paths = [path.relative_to(top) for path in (stored.settings_file, stored.flattened / file, stored.optimized / file)]
    # git applies its patterns only to files that exist, so it is shown empty ones in a scratch folder.
    with tempfile.TemporaryDirectory(prefix="flatstep-sparse-") as scratch:
        write_files({Path(scratch, "tree", path): b"" for path in paths})
        env = {"GIT_DIR": str(repo.git_dir), "GIT_WORK_TREE": f"{scratch}/tree", "GIT_INDEX_FILE": f"{scratch}/index"}
        is_left_out = _complaint(repo, "-C", f"{scratch}/tree", "add", "--dry-run", "--force", "--", *paths, env=env)
    if is_left_out:
        folder = stored.folder.relative_to(top)
        raise FlatstepError(
            f"{top} is a sparse checkout that leaves out {folder}, so git would not commit the results. "
            f"Add that folder: {shlex.join(['git', '-C', str(top), 'sparse-checkout', 'add', str(folder)])}"
        )


def _is_set(repo: git.Repo, key: str) -> bool:
    return bool(repo.git.config("--type=bool", key, with_exceptions=False) == "true")


def _complaint(repo: git.Repo, *arguments: object, **options: Any) -> str | None:
    """What git says if the command fails."""
    command = ["git", *map(str, arguments)]
    status, _, errors = repo.git.execute(command, with_extended_output=True, with_exceptions=False, **options)
    return (errors or f"git exited with {status}.") if status else None
