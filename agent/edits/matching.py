"""Find the lines that an edit means, although models quote loosely. Never guess between two places."""

import difflib
import re
from collections.abc import Callable

Edit = Callable[[list[str]], list[str]]
Form = Callable[[list[str], int, str], tuple[list[Edit], int] | None]
"""Given a reply's lines, a position and the file's name: the edits that start there, and where they end."""

_COMMENT = re.compile(r"""\s+#[^"']*$""")
_LOOSER: tuple[Callable[[str], str], ...] = (str, str.strip, lambda line: _COMMENT.sub("", line).strip())


class BadReply(Exception):
    """A reply that gives no candidate. The message is the model's feedback."""


def replace_lines(lines: list[str], old: list[str], new: list[str], what: str) -> list[str]:
    for normal in _LOOSER:
        have, want = list(map(normal, lines)), list(map(normal, old))
        starts = [start for start in range(len(lines)) if have[start : start + len(want)] == want]
        if len(starts) > 1:
            places = ", ".join(str(start + 1) for start in starts[:8])
            raise BadReply(f"{what} matches at lines {places}. Quote enough lines to match once:\n{old[0]}")
        if starts:
            start = starts[0]
            return [*lines[:start], *_reindent(new, old, lines[start : start + len(old)]), *lines[start + len(old) :]]
    text, part = "\n".join(lines), "\n".join(old)
    if text.count(part) == 1:  # it starts or ends within a line
        return text.replace(part, "\n".join(new)).split("\n")
    if part in text:
        raise BadReply(f"{what} matches in {text.count(part)} places. Quote enough to match once:\n{old[0]}")
    raise BadReply(f"{what} matches nothing. {_nearest(lines, old)}")


def _reindent(new: list[str], quoted: list[str], actual: list[str]) -> list[str]:
    """Shift the new lines by as much as the quoted ones were off."""

    def indent(line: str) -> int:
        return len(line) - len(line.lstrip())

    shift = next((indent(a) - indent(q) for q, a in zip(quoted, actual, strict=True) if q.strip()), 0)
    if not shift:
        return new
    return [" " * max(indent(line) + shift, 0) + line.lstrip() if line.strip() else line for line in new]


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
