"""Apply a reply in a git worktree, away from the user's files."""

from typing import Any

from agent.llm.edits import apply_reply
from flatten.control.session import Session
from flatten.store.rank_files import RankFiles, rank_file_name


def patch_in_worktree(session: Session, incumbent: RankFiles, reply: str, **means: Any) -> tuple[RankFiles, str]:
    """The candidate as it lies in the worktree, and git's diff of rank 0's file. The rest is as in `apply_reply`."""
    stored, repository = session.stored, session.repository
    patched = apply_reply(incumbent, reply, **means)
    with repository.worktree(stored) as worktree:
        folder = incumbent.write(worktree.path / stored.optimized.relative_to(repository.top))
        file = folder / rank_file_name(stored.name, 0)
        worktree.stage(file)
        patched.write(folder)
        return session.read(folder), worktree.diff(file)
