"""Blocks of C++ definitions: each replaces the one of its name in the file's kernels, or is added to them."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from agent.edits.matching import ELISION, BadReply
from flatten.kit import library_lines
from flatten.kit.library import INCLUDE

_INERT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.S)
_DIRECTIVE = re.compile(r"\s*#(?:\\\n|[^\n])*")
_NOT_THE_NAME = re.compile(r"__attribute__\s*\(\(.*?\)\)(?!\))|alignas\s*\([^)]*\)|template\s*<[^>]*>|\[[^\]]*\]", re.S)


class _Definition(NamedTuple):
    name: str
    start: int
    stop: int
    is_function: bool


def is_kernel_source(code: str) -> bool:
    """Whether the block is whole definitions, and not lines that the prose talks about."""
    return 'extern "C"' in code or any(each.is_function for each in _definitions(code))


def merge_kernels(lines: list[str], code: str, file_name: str, what: str) -> list[str]:
    code = code.replace(INCLUDE, "")
    given = list(_definitions(code))
    if _blanked(code)[given[-1].stop if given else 0 :].strip():
        raise BadReply(f"{what} ends within a definition, or its braces do not match.")
    if ELISION.search(code) or re.search(r"^\s*\.\.\.\s*$", code, re.M):
        raise BadReply(f"{what} leaves code out. Write each function whole, or use SEARCH/REPLACE.")
    if "'''" in code:
        raise BadReply(f"{what} holds ''', which would end the string that it goes into.")
    text = _with_library("\n".join(lines), file_name)
    sources = list(re.finditer(rf"'''\s*{re.escape(INCLUDE)}\n(.*?)'''", text, re.S))
    if not sources:
        raise BadReply(f"{what} has no place: the file's C++ is not in r''' quotes. Use SEARCH/REPLACE.")
    names = {each.name for each in given}
    found = max(sources, key=lambda source: len(names & {each.name for each in _definitions(source[1])}))
    source = found[1]
    present = {each.name: each for each in _definitions(source)}
    # What is new goes before the first of the replaced definitions that follow it, which may need it.
    slot, changes = len(source.rstrip()), []
    for each in reversed(given):
        old = present.pop(each.name, None)
        slot = min(slot, old.start) if old else slot
        changes.append((*((old.start, old.stop) if old else (slot, slot)), code[each.start : each.stop].strip()))
    for start, stop, new in sorted(changes, key=lambda change: (-change[0], -change[1])):
        source = f"{source[:start]}\n\n{new}{source[stop:]}"
    return f"{text[: found.start(1)]}\n{source.strip()}\n{text[found.end(1) :]}".split("\n")


def _with_library(text: str, file_name: str) -> str:
    if INCLUDE in text:
        return text
    try:
        body = ast.parse(text).body
    except SyntaxError as error:
        raise BadReply(f"The edits before the C++ block leave the file invalid: {error}") from None
    lines = text.split("\n")
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    users = (node for node in body if isinstance(node, ast.FunctionDef) or "library." in ast.unparse(node))
    first = next(users, imports[-1] if imports else body[0])
    at = min(each.lineno for each in (first, *getattr(first, "decorator_list", []))) - 1
    lines[at:at] = [*library_lines("KERNELS", "library", "", file_name.replace("_rank0.py", "_kit.py")), "", ""]
    return "\n".join(lines)


def _blanked(code: str) -> str:
    """Of the same length, with spaces for comments and literals."""
    return _INERT.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), code)


def _definitions(code: str) -> Iterator[_Definition]:
    """What stands at the top level. Each starts where the last one stops, and so has the comments above it."""
    bare, start = _blanked(code), 0
    while stop := _end(bare, start):
        head = re.split(r"[{=;]", _NOT_THE_NAME.sub("", bare[start:stop]))[0].strip()
        words = re.findall(r"\w+", head.partition("(")[0])
        is_function = len(words) > 1 and "(" in head and bare[stop - 1] == "}"
        # A prototype or a directive is known by its text, so that it replaces no function.
        is_named = words and not head.startswith("#") and (is_function or "(" not in head)
        comment = re.match(r"[ \t]*//[^\n]*", code[stop:])
        stop += comment.end() if comment else 0
        yield _Definition(words[-1] if is_named else code[start:stop].strip(), start, stop, is_function)
        start = stop


def _end(bare: str, start: int) -> int | None:
    if directive := _DIRECTIVE.match(bare, start):
        return directive.end()
    depth = 0
    for mark in re.compile(r"[(){};]").finditer(bare, start):
        depth += (mark[0] in "({") - (mark[0] in ")}")
        is_followed = re.compile(r"\s*[;,(]|[ \t]*\w+\s*[;,\[=]").match(bare, mark.end())
        if depth == 0 and (mark[0] == ";" or (mark[0] == "}" and not is_followed)):
            return mark.end()
    return None
