"""Apply a reply in a git worktree, away from the user's files."""

from agent.llm.edits import apply_reply
from flatstep.files.rank_files import RankFiles, rank_file_name
from flatten.control.session import Session


def patch_in_worktree(session: Session, incumbent: RankFiles, patch: str) -> tuple[RankFiles, str]:
    """`through_worktree`, for a logged patch."""
    return through_worktree(session, incumbent, apply_reply(incumbent, patch))


def through_worktree(session: Session, incumbent: RankFiles, patched: RankFiles) -> tuple[RankFiles, str]:
    """The candidate as it lies in the worktree, and git's diff of rank 0's file."""
    stored, repository = session.stored, session.repository
    with repository.worktree(stored) as worktree:
        folder = incumbent.write(worktree.path / stored.optimized.relative_to(repository.top))
        file = folder / rank_file_name(stored.name, 0)
        worktree.stage(file)
        patched.write(folder)
        return session.read(folder), worktree.diff(file)
