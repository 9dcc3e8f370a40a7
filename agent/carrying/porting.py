"""Apply a patch to a file that it was not written for, by a three-way merge that overlooks numbers."""

import ast
import builtins
import re
import symtable
from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher

from agent.llm.edits import BadReply
from agent.llm.edits.merging import Conflict, merge

_WHAT = "The patch"
_WORDS = re.compile(r"\w+|\W")
_NUMBER = re.compile(r"\b\d+(?:\.\d*)?(?:[eE][-+]?\d+)?")


def port(file: str, before: str, after: str, *, by_function: bool = False) -> str:
    """`file` with the changes from `before` to `after`. Raises `BadReply` where it has changed in the same place.

    With `by_function`, a function in which that happens is taken whole from `after`.
    """
    if by_function:
        file = _without_conflicts(file, before, after)
    try:
        ported = "\n".join(_merge(_lines(file), _lines(before), _lines(after))) + "\n"
        missing = _undefined(ported) - _undefined(after) - _undefined(file)
    except Conflict as conflict:
        raise BadReply(f"Today's file differs where it has: {conflict.line.strip()}") from None
    except SyntaxError as error:
        raise BadReply(f"Merged into today's file, it is not valid Python: {error.msg}.") from None
    if missing:
        raise BadReply(f"It needs {', '.join(sorted(missing))}, which today's file does not define.")
    return ported


def outline(line: str) -> str:
    """The line without its numbers and its spaces."""
    return "".join(_NUMBER.sub("#", line).split())


def _lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n")


def _merge(file: list[str], before: list[str], after: list[str]) -> list[str]:
    """First the patch is respelt with the file's own lines, wherever the two differ without being at odds."""
    base, theirs = list(before), list(after)
    patched = dict(_line_by_line(before, after))
    for at, ours in _line_by_line(list(map(outline, before)), list(map(outline, file))):
        line, to = file[ours], patched.get(at)
        if line == before[at]:
            continue
        if outline(line) == outline(before[at]) and _indent(line) == _indent(before[at]):
            base[at] = line
        if to is not None and after[to] == before[at]:
            base[at] = theirs[to] = line
        elif to is not None:
            with suppress(BadReply):
                theirs[to], base[at] = _merge_words(line, before[at], after[to]), line
    return merge(file, "\n".join(base) + "\n", "\n".join(theirs) + "\n", _WHAT)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _line_by_line(old: list[str], new: list[str]) -> Iterator[tuple[int, int]]:
    """The places of the lines that have stayed, or have each been replaced by one line."""
    for _, start, stop, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if stop - start == last - first:
            yield from zip(range(start, stop), range(first, last), strict=True)


def _merge_words(line: str, before: str, after: str) -> str:
    base, theirs = ("\n".join(_WORDS.findall(text)) + "\n" for text in (before, after))
    return "".join(merge(_WORDS.findall(line), base, theirs, _WHAT))


def _without_conflicts(file: str, before: str, after: str) -> str:
    """`file` with the text of `before` for each function that both have changed in the same place."""
    lines, base, theirs = _lines(file), _lines(before), _lines(after)
    old, new = _functions(before), _functions(after)
    for name, span in reversed(_functions(file).items()):
        if name in old:
            try:
                _merge(lines[span], base[old[name]], theirs[new.get(name, slice(0))])
            except BadReply:
                lines[span] = base[old[name]]
    return "\n".join(lines) + "\n"


def _functions(source: str) -> dict[str, slice]:
    """In the order of their lines."""
    try:
        nodes = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    except SyntaxError as error:
        raise BadReply(f"The old file is not valid Python: {error.msg}.") from None
    ordered = sorted(nodes.values(), key=lambda node: node.lineno)
    return {node.name: slice(node.lineno - 1, node.end_lineno) for node in ordered}


def _undefined(source: str) -> set[str]:
    """The global names that are read and never bound. This spares the gate a candidate that cannot run."""
    tables, read, bound = [symtable.symtable(source, "rank file", "exec")], set[str](), set(dir(builtins))
    bound.add("__conditional_annotations__")  # Python makes it, from 3.14
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if symbol.is_global() or table is tables[0]:
                (bound if symbol.is_assigned() or symbol.is_imported() else read).add(symbol.get_name())
    return read - bound
