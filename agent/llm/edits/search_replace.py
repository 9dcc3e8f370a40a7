"""SEARCH/REPLACE blocks."""

import re
from functools import partial

from agent.llm.edits.matching import ELISION, BadReply, Edit, check_heading, replace_lines
from agent.llm.edits.scopes import within

SEARCH = re.compile(r"\s*<{5,9} ?SEARCH\b(?: +in +(?P<names>[\w`, ]+))?.*")
_DIVIDER = re.compile(r"\s*={5,9}\s*")
_REPLACE = re.compile(r"\s*>{5,9} ?REPLACE\b.*")


def parse_search_replace(lines: list[str], start: int, file_name: str) -> tuple[list[Edit], int] | None:
    if not (opening := SEARCH.fullmatch(lines[start])):
        return None
    check_heading(lines, start, file_name)
    marks = (
        i for i in range(start + 1, len(lines)) if any(m.fullmatch(lines[i]) for m in (SEARCH, _DIVIDER, _REPLACE))
    )
    divider, end = next(marks, start), next(marks, start)
    what = f"The SEARCH block at line {start + 1} of the reply"
    if not (_DIVIDER.fullmatch(lines[divider]) and _REPLACE.fullmatch(lines[end])):
        raise BadReply(f"{what} is not followed by ======= and then >>>>>>> REPLACE.")
    old, new = lines[start + 1 : divider], lines[divider + 1 : end]
    if not "".join(old).strip():
        raise BadReply(f"{what} is empty. To add code, send a code block with the new definitions.")
    is_span = any(map(_is_gap, old))
    if len(ELISION.findall("\n".join(new))) > len(ELISION.findall("\n".join(old))) or (
        is_span and any(map(_is_gap, new))
    ):
        raise BadReply(f"{what} leaves code out of its replacement. Write that whole.")
    edit = partial(_replace_span if is_span else replace_lines, old=old, new=new, what=what)
    names = re.findall(r"\w+", opening["names"] or "")
    scoped: list[Edit] = [partial(within, name=name, edit=edit, what=what) for name in names]
    return scoped or [edit], end + 1


def _is_gap(line: str) -> bool:
    return line.strip() == "..."


def _replace_span(lines: list[str], old: list[str], new: list[str], what: str) -> list[str]:
    """Of whole lines: from the one that has the text before the `...`, to the next that has the text after it."""
    if len(old) != 3 or not (_is_gap(old[1]) and old[0].strip() and old[2].strip()):
        raise BadReply(f"{what} must have one line above its ... and one below.")
    firsts = [number for number, line in enumerate(lines) if old[0].strip() in line]
    if len(firsts) != 1:
        raise BadReply(f"{what} starts with a text that is on {len(firsts)} lines, and must be on one.")
    last = next((number for number in range(firsts[0] + 1, len(lines)) if old[2].strip() in lines[number]), None)
    if last is None:
        raise BadReply(f"{what} ends with a text that does not follow line {firsts[0] + 1}.")
    return [*lines[: firsts[0]], *new, *lines[last + 1 :]]
