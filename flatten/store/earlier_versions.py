"""What git remembers of a workload's optimized file."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import git

from flatstep.files.rank_files import rank_file_name
from flatstep.files.stored import StoredWorkload


class Committed(NamedTuple):
    """Rank 0's two files in one commit."""

    optimized: str
    baseline: str | None


def committed_versions(top: Path, stored: StoredWorkload, name: str, folder: Path) -> Iterator[Committed]:
    """Those of the workload `name` that led to the files in `folder`, the newest first."""
    file = rank_file_name(name, 0)
    with git.Repo(top) as repo:

        def commits(start: str, path: Path, *flags: str) -> list[str]:
            return str(repo.git.rev_list(*flags, start, "--", path, with_exceptions=False)).split()

        def text(commit: str, path: Path) -> str | None:
            # With its filters, as for LFS. GitPython's own reader also fails in a SHA-256 repository.
            name = f"{commit}:{path.relative_to(top).as_posix()}"
            try:
                data: bytes = repo.git.cat_file(
                    "--filters", name, stdout_as_string=False, strip_newline_in_stdout=False
                )
            except git.GitCommandError:
                return None
            return data.decode("utf-8-sig", "replace").replace("\r\n", "\n")

        set_aside = [] if folder == stored.optimized else commits("HEAD", folder / file)
        start = f"{set_aside[-1]}^" if set_aside else "HEAD"
        for commit in commits(start, stored.optimized / file, "--topo-order"):
            if (optimized := text(commit, stored.optimized / file)) is None:
                return
            yield Committed(optimized, text(commit, stored.flattened / file))
