"""SEARCH/REPLACE blocks."""

import re
from functools import partial

from agent.llm.edits.matching import ELISION, BadReply, Edit, check_heading, replace_lines

SEARCH = re.compile(r"\s*<{5,9} ?SEARCH\b.*")
_DIVIDER = re.compile(r"\s*={5,9}\s*")
_REPLACE = re.compile(r"\s*>{5,9} ?REPLACE\b.*")


def parse_search_replace(lines: list[str], start: int, file_name: str) -> tuple[list[Edit], int] | None:
    if not SEARCH.fullmatch(lines[start]):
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
    if len(ELISION.findall("\n".join(new))) > len(ELISION.findall("\n".join(old))):
        raise BadReply(f"{what} leaves code out of its replacement. Write that whole.")
    return [partial(replace_lines, old=old, new=new, what=what)], end + 1
