"""The user's git repository: commits of a workload's files alone, and worktrees."""

import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path

import filelock

from flatstep.errors import FlatstepError, some_of
from flatstep.files.stored import StoredWorkload
from flatstep.files.writing import write_files

try:
    import git

    from flatten.store import git_checks
except ImportError:  # GitPython looks for the program as it is imported
    raise FlatstepError("flatstep needs git, and there is none on PATH.") from None


_UNFINISHED = {
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "BISECT_LOG": "bisect",
}


class Repository:
    """The repository around a root. It commits only the files that it is given."""

    def __init__(self, root: Path, say: Callable[[str], None], own: bool = False) -> None:
        """Open the repository around `root`. Where there is none, make one and say so.

        With `own`, the root gets a scratch repository whatever is around it.
        """
        try:
            root.mkdir(parents=True, exist_ok=True)
            self._repo = git.Repo.init(root) if own else git.Repo(root, search_parent_directories=True)
        except git.InvalidGitRepositoryError:
            self._repo = git.Repo.init(root)
            say(f"Made a git repository in {root}, since results are kept as commits.")
        except OSError as error:
            raise FlatstepError(f"Cannot use {root} as the root: {error.strerror}.") from None
        if self._repo.working_tree_dir is None:
            raise FlatstepError(f"{root} is in a bare git repository; flatstep needs a working tree.")
        self.top = Path(self._repo.working_tree_dir).resolve()
        git_checks.require_usable(self._repo)
        if own:  # it is thrown away, so nobody should be asked to sign for it
            self._repo.git.config("commit.gpgsign", "false")

    @classmethod
    def of(cls, stored: StoredWorkload, say: Callable[[str], None]) -> "Repository":
        """The one around the root. If that ignores the target's folder, the folder has a repository of its own."""
        if (stored.folder / ".git").exists():
            return cls(stored.folder, say)
        outer, folder = cls(stored.root, say), f"{stored.folder}/"
        if outer._repo.git.ls_files("--", folder) or not outer._repo.ignored(folder):
            git_checks.require_checked_out(outer._repo, stored)
            return outer
        say(f"git ignores {stored.folder}, so its results are kept as commits of a repository in that folder.")
        git.Repo.init(stored.folder)
        return cls(stored.folder, say)

    def require_ready(self, say: Callable[[str], None]) -> None:
        """Say now what would make a commit fail, or get lost, after hours of work."""
        for marker, state in _UNFINISHED.items():
            if Path(self._repo.git_dir, marker).exists():
                raise FlatstepError(f"{self.top} is in the middle of a {state}. Finish or abort it first.")
        with self._file_lock("commit"):  # git's locks may be those of a promotion of another workload
            git_checks.require_unlocked(self._repo)
        git_checks.require_signing(self._repo)
        if not self._repo.git.symbolic_ref("--quiet", "HEAD", with_exceptions=False):
            say("HEAD is detached, so commits will be on no branch. Keep them with: git switch -c NAME")

    @property
    def has_commits(self) -> bool:
        return bool(self._repo.git.rev_parse("--verify", "--quiet", "HEAD", with_exceptions=False))

    @contextmanager
    def lock(self, stored: StoredWorkload) -> Iterator[None]:
        """Be the only writer of a workload. The system releases the lock when its holder dies."""
        lock, holder = self._file_lock(self._key(stored)), self._private(f"{self._key(stored)}.pid")
        if holder.exists():
            gc.collect()  # the holder may be an object of this process that nothing refers to any more
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            who = f"process {holder.read_text()}" if holder.exists() else "another process"
            raise FlatstepError(f"{stored} is locked by {who}. Wait for that run to end, or stop it.") from None
        try:
            write_files({holder: str(os.getpid()).encode()})
            yield
        finally:
            holder.unlink(missing_ok=True)
            lock.release()

    def has_changes(self, paths: list[Path]) -> bool:
        return bool(self._repo.git.status("--porcelain", "--ignored", "--", *paths))

    def commit(self, files: Mapping[Path, bytes | None], message: str) -> str:
        """Write `files` (None deletes) and commit them alone: all of that, or none. Returns the commit."""
        with self._file_lock("commit"), tempfile.TemporaryDirectory(prefix="flatstep-commit-") as staging:
            staged: dict[str, str | None] = dict.fromkeys(map(str, files))
            for number, (path, data) in enumerate(files.items()):
                if data is not None:
                    copy = Path(staging, f"{number}-{path.name}")
                    write_files({copy: data})
                    staged[str(path)] = str(copy)
            # A session of its own, so that neither Ctrl-C nor our death stops it halfway.
            script = Path(__file__).with_name("transaction.py")
            process = subprocess.Popen(
                [sys.executable, "-P", script, json.dumps([str(self.top), staged, message])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
            try:
                output = process.communicate()[0].strip()
            finally:
                process.wait()
        if process.returncode:
            names = some_of([os.path.relpath(path, self.top) for path in files])
            raise FlatstepError(f"git could not commit in {self.top}, so these are as they were: {names}.\n{output}")
        return output

    def last_commit(self, path: Path) -> str:
        return str(self._repo.git.log("-1", "--format=%H", "--", path))

    @contextmanager
    def worktree(self, stored: StoredWorkload) -> Iterator["Worktree"]:
        """An empty worktree at HEAD, for the holder of the lock. A large repository costs nothing."""
        path = self._private(f"worktree-{self._key(stored)}")
        remove = partial(self._repo.git.worktree, "remove", "--force", "--force", path, with_exceptions=False)
        if path.exists():  # left by a run that was killed
            remove()
            shutil.rmtree(path, ignore_errors=True)
        try:
            self._repo.git.worktree("add", "--force", "--detach", "--no-checkout", path, "HEAD")
            yield Worktree(path)
        except git.GitCommandError as error:
            raise FlatstepError(f"git failed in the worktree {path}: {error.stderr.strip()}") from None
        finally:
            remove()

    def _key(self, stored: StoredWorkload) -> str:
        return sha256(os.fsencode(stored.settings_file.relative_to(self.top))).hexdigest()[:16]

    def _private(self, name: str) -> Path:
        return Path(self._repo.git_dir, "flatstep", name).resolve()

    def _file_lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self._private(f"{name}.lock"), thread_local=False)


class Worktree:
    """A scratch checkout, in which a patch is applied."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._git = git.Git(path)

    def stage(self, file: Path) -> None:
        self._git.add("--force", "--", file)

    def diff(self, file: Path) -> str:
        """The change to `file` since it was staged, in a form that the user's git settings do not alter."""
        plain = ["--no-ext-diff", "--no-textconv", "--no-color", "-U3", "--src-prefix=a/", "--dst-prefix=b/"]
        return str(self._git.diff(*plain, "--text", "--", file, strip_newline_in_stdout=False))
