"""Make a candidate the incumbent: an MFU line on top of every rank file, and one commit."""

import re
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from bench.mfu import mfu_text
from bench.result import Result
from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest, Origin
from flatstep.files.rank_files import RankFiles
from flatten.control.session import Session
from flatten.store.redaction import redact

_IDEA_LENGTH = 100


def one_line(idea: str) -> str:
    """`idea` made safe for a comment at the top of a Python file, and for a commit's subject."""
    printable = "".join(character if character.isprintable() else " " for character in redact(idea))
    # "encoding: x" in a file's first lines would declare its encoding.
    line = re.sub(r"(coding)[:=]", r"\1,", " ".join(printable.split()))
    return line if len(line) <= _IDEA_LENGTH else line[: _IDEA_LENGTH - 3].rstrip() + "..."


def header_line(result: Result, fingerprint: str, idea: str, now: datetime) -> str:
    when = f"promoted {now:%Y-%m-%d %H:%M}, fingerprint: {fingerprint}"
    return f"# MFU: {mfu_text(result.mfu)} ({when}) {result.speedup:.3f}x: {one_line(idea)}\n"


class Promotion(NamedTuple):
    """The figures in one MFU line of a rank file."""

    mfu: float | None
    speedup: float


def read_header(header: str) -> list[Promotion]:
    """The newest first."""
    figures = re.findall(r"^# MFU: (?:([\d.]+)%|none[^(]*) \([^)]*\) ([\d.]+)x", header, re.M)
    return [Promotion(float(mfu) if mfu else None, float(speedup)) for mfu, speedup in figures]


def promote(
    session: Session,
    incumbent: RankFiles,
    candidate: RankFiles,
    result: Result,
    idea: str,
    origin: Origin | None = None,
) -> tuple[RankFiles, str]:
    """Commit `candidate` on the current branch. Returns the new incumbent and the commit.

    Without an `origin`, the candidate is one patch, which is known by its idea.
    """
    stored, repository = session.stored, session.repository
    if session.read(stored.optimized) != incumbent:
        raise FlatstepError(f"The optimized files of {stored} changed during the run, so nothing was promoted.")
    before = incumbent.contents(stored.optimized)
    if repository.has_changes(list(before)):
        repository.commit({path: path.read_bytes() for path in before}, f"Keep the edits made to {stored}")
        session.say("The optimized files had uncommitted edits, which now have a commit of their own")
    line, manifest = header_line(result, str(stored.target), idea, datetime.now()), Manifest.of(candidate)
    origin = origin or Origin(key=one_line(idea), idea=one_line(idea), patches=1)
    manifest.origins = (Manifest.of(incumbent).origins or {}) | {line.removesuffix("\n"): origin}
    promoted = replace(manifest.within(candidate), header=line + incumbent.header)
    subject = f"Speed up {stored} {result.speedup:.3f}x: {one_line(idea)}"
    message = f"{subject}\n\n{result.feedback}\nMFU {mfu_text(result.mfu)}."
    return promoted, repository.commit(promoted.contents(stored.optimized), message)
