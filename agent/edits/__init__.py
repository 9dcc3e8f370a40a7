"""Turn a reply into a candidate. All of its edits apply, or none does."""

import re

from agent.edits.definitions import parse_definitions
from agent.edits.matching import BadReply, Edit, Form
from agent.edits.search_replace import parse_search_replace
from agent.edits.unified_diff import parse_diff
from flatten.rank_files import RankFiles, rank_file_name, split_header

__all__ = ["BadReply", "apply_reply", "idea_of"]

_FORMS: tuple[Form, ...] = (parse_search_replace, parse_diff, parse_definitions)
_THINKING = re.compile(r"\A\s*<(think|thinking)>.*?</\1>", re.S)


def apply_reply(incumbent: RankFiles, reply: str) -> RankFiles:
    """The incumbent with the reply's edits to rank 0's file carried over to every rank."""
    edits = _parse(_lines(reply), rank_file_name(incumbent.name, 0))
    if not edits:
        raise BadReply("The reply has no patch: no SEARCH/REPLACE block, diff or code block with definitions.")
    lines = incumbent.text.removesuffix("\n").split("\n")
    for edit in edits:
        lines = edit(lines)
    source = split_header("\n".join(lines) + "\n")[1]
    if source.strip() == incumbent.sources[0].strip():
        raise BadReply("The patch changes nothing. A code block counts only if it has top-level definitions.")
    if incumbent.edits_constants(source):
        raise BadReply("The patch edits the rank constants. Compute what differs by rank from RANK, below them.")
    return incumbent.carry_over(source)


def idea_of(reply: str) -> str:
    """The reply's `Idea:` line, or else its first line of prose."""
    lines = [line.strip() for line in _lines(reply) if line.strip()]
    for line in lines:
        if idea := re.match(r"[#*_ ]*idea[*_ ]*:[*_ ]*(.+)", line, re.I):
            return idea[1].strip("*_ ")
    is_prose = lines and not re.match(r"```|~~~|<<<|--- |diff |@@", lines[0])
    return lines[0].lstrip("# ") if is_prose else "no idea stated"


def _lines(reply: str) -> list[str]:
    return _THINKING.sub("", reply.removeprefix("\ufeff")).replace("\r\n", "\n").split("\n")


def _parse(lines: list[str], file_name: str) -> list[Edit]:
    edits, position = [], 0
    while position < len(lines):
        found = next(filter(None, (form(lines, position, file_name) for form in _FORMS)), None)
        new, position = found or ([], position + 1)
        edits += new
    return edits
