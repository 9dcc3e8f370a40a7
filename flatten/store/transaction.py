"""Replace files and commit them, or put everything back. `Repository.commit` runs this as a script."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import git

_REWRITTEN = "A commit hook rewrote files that had been proven as they were. Have it skip targets/."


def commit(top: str, staged: dict[str, str | None], message: str) -> str:
    repo = git.Git(top)
    new = {Path(path): Path(copy).read_bytes() if copy else None for path, copy in staged.items()}
    old = {path: path.read_bytes() if path.exists() else None for path in new}
    paths = [path for path in new if new[path] is not None or repo.ls_files("--", path)]
    untracked = [path for path in paths if not repo.ls_files("--", path)]
    head = repo.rev_parse("--verify", "--quiet", "HEAD", with_exceptions=False)
    with tempfile.TemporaryDirectory(prefix="flatstep-", dir=repo.rev_parse("--absolute-git-dir")) as spare:
        # Once the disk is full, the old files cannot be written again. These copies can still be renamed.
        changing = [path for path in new if old[path] not in (None, new[path])]
        copies = {path: Path(spare, f"{number}-{path.name}") for number, path in enumerate(changing)}
        _write({copy: old[path] for path, copy in copies.items()})
        try:
            _write(new)
            if untracked:  # git commits only paths that it knows
                repo.add("--force", "--intent-to-add", "--", *untracked)
            if repo.status("--porcelain", "--", *paths):
                repo.commit("--only", "--message", message, "--", *paths, env=identity(repo))
                if any(data is not None and path.read_bytes() != data for path, data in new.items()):
                    repo.update_ref(*(["HEAD", head] if head else ["-d", "HEAD"]))
                    repo.reset("--quiet", "--", *paths)
                    raise OSError(_REWRITTEN)
        except (git.GitError, OSError):
            for path, copy in copies.items():
                shutil.move(copy, path)
            _write(old)
            if untracked:
                repo.rm("--cached", "--force", "--ignore-unmatch", "--", *untracked, with_exceptions=False)
            raise
    return str(repo.rev_parse("HEAD"))


def _write(files: dict[Path, bytes | None]) -> None:
    for path, data in files.items():
        if data is None:
            path.unlink(missing_ok=True)
        elif not path.exists() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_name(f".{path.name}.partial")
            try:
                partial.write_bytes(data)
                partial.replace(path)
            except OSError as error:
                partial.unlink(missing_ok=True)
                raise OSError(f"Cannot write {path}: {error.strerror}.") from None


def identity(repo: git.Git) -> dict[str, str]:
    """Nothing where git knows who the user is; otherwise a stand-in for this commit alone."""
    env: dict[str, str] = {}
    for role in ("AUTHOR", "COMMITTER"):
        if not repo.var(f"GIT_{role}_IDENT", with_exceptions=False):
            env |= {f"GIT_{role}_NAME": "flatstep", f"GIT_{role}_EMAIL": "flatstep@localhost"}
    return env


if __name__ == "__main__":
    try:
        print(commit(*json.loads(sys.argv[1])))
    except git.GitCommandError as error:
        print(f"{error.stdout}{error.stderr}".strip())
        sys.exit(1)
    except OSError as error:
        print(error)
        sys.exit(1)
