"""`SEARCH in NAME`: an edit that sees only one function or kernel, since lines repeat between them."""

import ast
from collections.abc import Iterator

from agent.llm.edits.cpp import CppSource, members
from agent.llm.edits.kernel_source import kernel_strings
from agent.llm.edits.matching import BadReply, Edit
from flatstep.errors import did_you_mean

_HIDDEN = "⋮"  # which no code has


def within(lines: list[str], name: str, edit: Edit, what: str) -> list[str]:
    """A kernel and the line that binds it have one name, and the edit sees both."""
    spans = list(_definitions("\n".join(lines), what))
    inside = {number for each, span in spans if each == name for number in span}
    if not inside:
        raise BadReply(f"{what} is for {name}, which the file lacks.{did_you_mean(name, [each for each, _ in spans])}")
    others = (line for number, line in enumerate(lines) if number not in inside)
    edited = edit([line if number in inside else _HIDDEN for number, line in enumerate(lines)])
    if edited.count(_HIDDEN) != len(lines) - len(inside):
        raise BadReply(f"{what} reaches beyond {name}.")
    return [next(others) if line == _HIDDEN else line for line in edited]


def _definitions(text: str, what: str) -> Iterator[tuple[str, range]]:
    """Each top-level name of the Python and of the kernels, with its lines."""
    try:
        body = ast.parse(text).body
    except SyntaxError as error:
        raise BadReply(f"{what} follows edits that leave the file invalid: {error}") from None
    for node in body:
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Assign([ast.Name(name)]):
                yield name, range(node.lineno - 1, node.end_lineno or 0)
    for source in kernel_strings(text):
        for each in members(CppSource(source[1]).definitions):
            start = each.stop - len(source[1][each.start : each.stop].lstrip())
            first, last = (text.count("\n", 0, source.start(1) + place) for place in (start, each.stop))
            yield each.name, range(first, last + 1)
