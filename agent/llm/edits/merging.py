"""`BASE: 7` or `BASE: T2`, a line that brings in the changes of an attempt or a trial, so they need not be repeated."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import NamedTuple

from agent.llm.edits.matching import BadReply, Edit

Recall = Callable[[int, bool], tuple[str, str]]
"""Given a number, and whether it is a trial's and not an attempt's: rank 0's code before and after its edits."""

_BASE = re.compile(r"[\s>*`-]*base[*`]*:[\s*`]*((?:(?:attempts?|trials?|t|and|[\s,+#])*\d++)+)[\s*`.]*(\(.*\))?", re.I)


class Conflict(BadReply):
    """Both sides of a merge have changed the same line."""

    def __init__(self, what: str, line: str) -> None:
        super().__init__(f"{what} cannot be built on: the file has since changed where it did, at:\n{line}")
        self.line = line


class _Change(NamedTuple):
    start: int
    stop: int
    lines: list[str]


def is_base(line: str) -> bool:
    return len(line) < 200 and bool(_BASE.fullmatch(line))


def bases_of(reply: str) -> list[tuple[int, bool]]:
    """Each number, and whether it is a trial's."""
    lines = (line.partition("(")[0] for line in reply.splitlines() if is_base(line))
    found = (each for line in lines for each in re.findall(r"(\bt(?:rials?)?[\s#]*)?(\d+)", line, re.I))
    return [(int(number), bool(word)) for word, number in found]


def parse_base(recall: Recall, lines: list[str], start: int, _file_name: str) -> tuple[list[Edit], int] | None:
    if not is_base(lines[start]):
        return None

    def edit(number: int, is_trial: bool) -> Edit:
        return lambda file: merge(file, *recall(number, is_trial), f"{'Trial' if is_trial else 'Attempt'} {number}")

    return [edit(*each) for each in bases_of(lines[start])], start + 1


def merge(lines: list[str], before: str, after: str, what: str) -> list[str]:
    """`lines` with the changes from `before` to `after`. Unlike in git, changes to neighbouring lines get along."""
    base = before.removesuffix("\n").split("\n")
    ours, theirs = _changes(base, lines), _changes(base, after.removesuffix("\n").split("\n"))
    theirs = [change for change in theirs if not any(_holds(other, change) for other in ours)]
    for change in theirs:
        if any(change.start < other.stop and other.start < change.stop for other in ours):
            line = next(filter(str.strip, [*base[change.start : change.stop], *change.lines]), "")
            raise Conflict(what, line)
    for start, stop, new in sorted([*ours, *theirs], key=lambda change: change[:2])[::-1]:
        base[start:stop] = new
    return base


def _holds(ours: _Change, theirs: _Change) -> bool:
    """Whether theirs has been made already, perhaps with more lines beside it."""
    if theirs.start != theirs.stop:
        return ours == theirs
    inserted, there = ("\n".join(["", *filter(str.strip, each.lines), ""]) for each in (theirs, ours))
    return ours.start <= theirs.start <= ours.stop and inserted in there


def _changes(old: list[str], new: list[str]) -> list[_Change]:
    changes = []
    for tag, start, stop, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "delete" or (tag == "replace" and stop - start == last - first):  # line by line, to collide less
            changes += [_Change(start + n, start + n + 1, new[first:last][n : n + 1]) for n in range(stop - start)]
        elif tag != "equal":
            changes.append(_Change(start, stop, new[first:last]))
    return changes
