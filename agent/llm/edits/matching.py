"""Find the lines that an edit means, although models quote loosely. Never guess between two places."""

import difflib
import re
from collections.abc import Callable
from pathlib import PurePosixPath

from bench.result import Verdict
from flatstep.files.rank_files import RankFiles

Edit = Callable[[list[str]], list[str]]
Form = Callable[[list[str], int, str], tuple[list[Edit], int] | None]
"""Given a reply's lines, a position and the file's name: the edits that start there, and where they end."""

CLOSED = "..."
"""Takes the place of a closing fence that has been dealt with."""

# A comment that is an ellipsis, starts with one, or speaks of the rest of the code.
ELISION = re.compile(
    r"^\s*(#|//|/\*)\s*\(?((\.\.\.|…)\)?\s*(\*/)?$|(\.\.\.|…|(the )?rest (of (the|this) )?(code|function|file|body|is))"
    r".*\b(unchanged|same|existing|as before))",
    re.I | re.M,
)

_HEADING = re.compile(
    r"[#*`\s]*(?:file(?:name)?:)?[*`\s]*(\S+\.(?:py|h|toml|json|md|txt|sh)|[.~]*/[\w./-]+)[*`:\s]*", re.I
)
_COMMENT = re.compile(r"""(\s+#|(?<=[;{}])\s+//)[^"']*$""")
_LOOSER: tuple[Callable[[str], str], ...] = (str, str.strip, lambda line: _COMMENT.sub("", line).strip())


class BadReply(Exception):
    """A reply that gives no candidate. The message is the model's feedback."""

    rest: RankFiles | None = None
    """The files with those of the reply's edits that did apply."""

    def __init__(self, feedback: str, verdict: Verdict = "bad_reply") -> None:
        """The verdict is the gate's where it rejected the edits before a rewrite."""
        super().__init__(feedback)
        self.verdict: Verdict = verdict


def replace_lines(lines: list[str], old: list[str], new: list[str], what: str) -> list[str]:
    for normal in _LOOSER:
        have, want = list(map(normal, lines)), list(map(normal, old))
        starts = [start for start in range(len(lines)) if have[start : start + len(want)] == want]
        if len(starts) > 1:
            places = ", ".join(str(start + 1) for start in starts[:8])
            raise BadReply(
                f"{what} matches at lines {places}. Quote enough lines to match once.{_around(lines, starts)}"
            )
        if starts:
            start = starts[0]
            return [*lines[:start], *_reindent(new, old, lines[start : start + len(old)]), *lines[start + len(old) :]]
    text, part = "\n".join(lines), "\n".join(old)
    # It may start or end within a line, but not within a word or a number.
    before = r"(?<!\w)" if re.match(r"\w", part) else ""
    after = r"(?!\w|\.\d)" if re.search(r"\w\Z", part) else ""
    pattern = before + re.escape(part) + after
    matches = list(re.finditer(pattern, text))
    if len(matches) == 1:
        return (text[: matches[0].start()] + "\n".join(new) + text[matches[0].end() :]).split("\n")
    if matches:
        starts = [text.count("\n", 0, found.start()) for found in matches]
        raise BadReply(f"{what} matches in {len(starts)} places. Quote enough to match once.{_around(lines, starts)}")
    raise BadReply(f"{what} matches nothing. {_nearest(lines, old)}")


def _reindent(new: list[str], quoted: list[str], actual: list[str]) -> list[str]:
    """Shift the new lines by as much as the quoted ones were off."""

    def indent(line: str) -> int:
        return len(line) - len(line.lstrip())

    shift = next((indent(a) - indent(q) for q, a in zip(quoted, actual, strict=True) if q.strip()), 0)
    if not shift:
        return new
    return [" " * max(indent(line) + shift, 0) + line.lstrip() if line.strip() else line for line in new]


def _around(lines: list[str], starts: list[int]) -> str:
    return "".join(f"\nAround line {at + 1}:\n" + "\n".join(lines[max(at - 1, 0) : at + 2]) for at in starts[:3])


def require_own_file(path: str, file_name: str) -> None:
    if PurePosixPath(path).name != file_name or ".." in PurePosixPath(path).parts:
        raise BadReply(f"The edit is for {path}. Only {file_name} may be edited; it reaches every rank.")


def check_heading(lines: list[str], start: int, file_name: str) -> None:
    """A line above an edit, or above its fence, may name the file that it is for."""
    above = (line for line in reversed(lines[max(start - 2, 0) : start]) if not re.match(r"\s*(```|~~~)", line))
    if path := _HEADING.fullmatch(next(above, "")):
        require_own_file(path[1], file_name)


def _nearest(lines: list[str], old: list[str]) -> str:
    known = [_LOOSER[-1](line) for line in lines]
    missing = next((line for line in old if _LOOSER[-1](line) not in known), None)
    anchor = _LOOSER[-1](missing or old[0])
    close = difflib.get_close_matches(anchor, known, n=1, cutoff=0.3)
    opening = f"This line is not in the file:\n{missing}" if missing else "Its lines do not follow one another."
    if not close:
        return opening
    at = known.index(close[0])
    return f"{opening}\nThe nearest lines, from line {max(at, 1)}, are:\n" + "\n".join(lines[max(at - 1, 0) : at + 3])
