"""Turn a reply into a candidate. All of its edits apply, or none does."""

import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from agent.llm.edits.definitions import parse_definitions
from agent.llm.edits.matching import BadReply, Edit, Form
from agent.llm.edits.merging import Recall, parse_base
from agent.llm.edits.named_rewrite import is_call, parse_call
from agent.llm.edits.readable import TOO_DEEP, require_readable
from agent.llm.edits.search_replace import parse_search_replace
from agent.llm.edits.unified_diff import parse_diff
from flatstep.files.rank_files import RankFiles, rank_file_name, split_header

__all__ = ["BadReply", "NoEdits", "RunRewrite", "apply_reply", "heading_of", "require_readable", "split_snippet"]

RunRewrite = Callable[[RankFiles, str, dict[str, Any]], str]
"""Given files, a rewrite's name and its arguments: rank 0's new text."""

_FORMS: tuple[Form, ...] = (parse_search_replace, parse_diff, parse_definitions)
_PROBLEMS_TOLD = 5
_THINKING = re.compile(r"\A\s*<(think|thinking)>.*?</\1>", re.S)
_SNIPPET = re.compile(r"^( *)(`{3,}|~{3,}) *(?:python +)?snippet *\n(.*?)^ *\2 *$", re.I | re.M | re.S)


class NoEdits(BadReply):
    """The reply has nothing to apply."""


def apply_reply(
    incumbent: RankFiles, reply: str, run_rewrite: RunRewrite | None = None, recall: Recall | None = None
) -> RankFiles:
    """The incumbent with the reply's edits to rank 0's file carried over to every rank."""

    def rewriter(lines: list[str], name: str, arguments: dict[str, Any]) -> list[str]:
        if problems or not run_rewrite:
            raise BadReply(f"So REWRITE: {name} was not run.")
        return run_rewrite(_carried_over(incumbent, lines), name, arguments).removesuffix("\n").split("\n")

    forms: list[Form] = [*_FORMS, partial(parse_call, rewriter)]
    forms += [partial(parse_base, recall)] if recall else []
    edits, problems = (
        _parse(_lines(split_snippet(reply)[0]), rank_file_name(incumbent.name, 0), forms),
        list[BadReply](),
    )
    if not edits:
        raise NoEdits("The reply has no patch: no SEARCH/REPLACE block, diff or code block with definitions.")
    lines = incumbent.text.removesuffix("\n").split("\n")
    for edit in edits:
        try:
            with _reading("An edit"):
                lines = edit(lines)
        except BadReply as problem:
            problems.append(problem)
    candidate = _carried_over(incumbent, lines)
    is_changed = candidate.sources[0].strip() != incumbent.sources[0].strip()
    if problems:
        failure = BadReply("\n\n".join(map(str, problems[:_PROBLEMS_TOLD])), problems[0].verdict)
        failure.rest = candidate if is_changed else None
        raise failure
    if not is_changed:
        raise NoEdits("The patch changes nothing. A code block counts only if it has top-level definitions.")
    return candidate


def _carried_over(incumbent: RankFiles, lines: list[str]) -> RankFiles:
    source = split_header("\n".join(lines) + "\n")[1]
    if incumbent.edits_constants(source):
        raise BadReply("The patch edits the rank constants. Compute what differs by rank from RANK, below them.")
    return incumbent.carry_over(source)


def heading_of(reply: str) -> tuple[str, str]:
    """The word `idea` or `trial`, and the rest of the reply's line that starts so. Or else its first line of prose."""
    lines = [line.strip() for line in _lines(reply) if line.strip()]
    for line in lines:
        if found := re.match(r"[#*_ ]*(idea|trial)[*_ ]*:[*_ ]*(.+)", line, re.I):
            return found[1].lower(), found[2].strip("*_ ")
    is_prose = lines and not re.match(r"```|~~~|<<<|--- |diff |@@", lines[0])
    return "idea", lines[0].lstrip("# ") if is_prose else "no idea stated"


def split_snippet(reply: str) -> tuple[str, str | None]:
    """The reply with blank lines in place of its `snippet` blocks, and their code."""
    text = "\n".join(_lines(reply))
    code = "".join(textwrap.dedent(found[3]) for found in _SNIPPET.finditer(text))
    return _SNIPPET.sub(lambda found: "\n" * found[0].count("\n"), text), code or None


def _lines(reply: str) -> list[str]:
    return _THINKING.sub("", reply.removeprefix("\ufeff")).replace("\r\n", "\n").split("\n")


@contextmanager
def _reading(what: str) -> Iterator[None]:
    """A reply that a parser gives up on must not end the run, since a resume would meet the same reply."""
    try:
        yield
    except (RecursionError, MemoryError):
        raise BadReply(f"{what} {TOO_DEEP}") from None
    except (ValueError, IndexError) as error:  # such as a number of thousands of digits, or a file left empty
        raise BadReply(f"{what} cannot be read: {error}") from None


def _fail(problem: BadReply, _lines: list[str]) -> list[str]:
    raise problem


def _after_block(lines: list[str], start: int) -> int:
    """Where to read on after an edit that is malformed."""
    if is_call(lines[start]):
        return start + 1
    ends = (i for i in range(start + 1, len(lines)) if re.match(r"\s*(```|~~~|>{5,9} ?REPLACE)", lines[i]))
    return next(ends, len(lines)) + 1


def _parse(lines: list[str], file_name: str, forms: list[Form]) -> list[Edit]:
    edits, position = list[Edit](), 0
    while position < len(lines):
        try:
            with _reading(f"The edit at line {position + 1} of the reply"):
                found = next(filter(None, (form(lines, position, file_name) for form in forms)), None)
        except BadReply as problem:  # the edits after it can still be built on
            found = [partial(_fail, problem)], _after_block(lines, position)
        new, position = found or ([], position + 1)
        edits += new
    return edits
