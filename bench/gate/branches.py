"""A rank file holds one branch of its model. A candidate must go on refusing the inputs that take another."""

from contextlib import suppress

from bench.result import Rejection
from bench.side import Allowance, Draw, Side
from flatstep.errors import some_of
from flatstep.files.rank_files import RankFiles
from flatstep.files.results import differing
from flatten.control.session import Session
from flatten.ir.stresses import describe
from flatten.workers.team import TeamFailure


def require_refusal(session: Session, files: RankFiles, allowance: Allowance, draw: Draw) -> None:
    """The baseline's `expect` failed on `draw`. Raises `Rejection` if `files` run on it and differ from eager."""
    with suppress(TeamFailure):  # an error is no silent difference, and an input that eager refuses has no right answer
        with session.staged(files) as folder, Side(session, allowance) as candidate:
            candidate.load(folder)
            found = candidate.call(draw).digests
        with Side(session, Allowance()) as eager:
            expected = eager.call(draw).digests
        if wrong := differing(expected, found):
            raise Rejection(
                "mismatch",
                f"The model takes another branch on this input, and the step ran on and gave another "
                f"{some_of(list(wrong))}. Keep each `expect` and what it tests. {describe(draw.stress, draw.aims)}",
            )
