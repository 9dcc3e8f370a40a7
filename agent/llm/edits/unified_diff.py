"""Unified diffs. A hunk goes where its line numbers say if it matches there, and else where its text is."""

import re

from agent.llm.edits.matching import CLOSED, BadReply, Edit, replace_lines, require_own_file


def parse_diff(lines: list[str], start: int, file_name: str) -> tuple[list[Edit], int] | None:
    position = start
    if is_file_header(lines, start):
        path = lines[start + 1][4:].split("\t")[0].strip().strip('"')
        # git escapes what is not ASCII in a name.
        name = re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8) % 256]), path.encode()).decode(errors="replace")
        require_own_file(name, file_name)
        position += 2
    edits = []
    while position < len(lines) and lines[position].startswith("@@"):
        end = position + 1
        while end < len(lines) and lines[end][:1] in ("", " ", "+", "-", "\\") and not is_file_header(lines, end):
            end += 1
        is_open = lines[end : end + 1] != [CLOSED]
        edits.append(_hunk(lines[position], lines[position + 1 : end], position + 1, is_open))
        position = end
    return (edits, position) if edits else None


def is_file_header(lines: list[str], at: int) -> bool:
    return lines[at].startswith("--- ") and "".join(lines[at + 1 : at + 2]).startswith("+++ ")


def _hunk(header: str, body: list[str], reply_line: int, is_open: bool) -> Edit:
    while body and not body[-1]:
        body = body[:-1]
    old = [line[1:] for line in body if line[:1] in ("", " ", "-")]
    new = [line[1:] for line in body if line[:1] in ("", " ", "+")]
    stated = re.search(r"\+(\d+)", header)  # line numbers are of the file as the earlier hunks have left it
    what = f"The hunk at line {reply_line} of the reply"

    def edit(lines: list[str]) -> list[str]:
        if not old:
            raise BadReply(f"{what} has no context lines, so it cannot be placed.")
        at = int(stated[1]) - 1 if stated else -1
        if at >= 0 and lines[at : at + len(old)] == old:
            return [*lines[:at], *new, *lines[at + len(old) :]]
        try:
            return replace_lines(lines, old, new, what)
        except BadReply:  # outside a fence, a list in the prose below looks like more of the hunk
            if not (is_open and "" in body):
                raise
            cut = len(body) - 1 - body[::-1].index("")
            if not all(line.startswith("- ") for line in body[cut + 1 :]):
                raise
            return _hunk(header, body[:cut], reply_line, is_open)(lines)

    return edit
