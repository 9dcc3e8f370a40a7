"""Print straight-line code that frees each value at its last use. Folding and the rewrites share it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

INDENT = "    "


@dataclass
class Line:
    """One statement, with the names that it reads and writes."""

    code: str
    reads: Sequence[str] = field(default_factory=list)
    writes: Sequence[str] = field(default_factory=list)
    comment: str = ""


def print_lines(lines: Sequence[Line], released: Collection[str]) -> list[str]:
    """The lines, indented, with a `del` of each name in `released` where it is last used.

    Without that, a function would hold every activation until it returns.
    """
    last_use = {name: index for index, line in enumerate(lines) for name in (*line.writes, *line.reads)}
    printed = []
    for index, line in enumerate(lines):
        names = dict.fromkeys((*line.reads, *line.writes))
        done = [name for name in names if name in released and last_use[name] == index]
        parts = [line.code] if line.code else []
        if done and not line.code.startswith("return"):
            parts.append(f"del {', '.join(done)}")
        text = "  ".join(filter(None, ["; ".join(parts), line.comment and f"# {line.comment}"]))
        if text:
            printed.append(INDENT + text)
    return printed
