"""Blocks of C++ definitions: each replaces the one of its name in the file's kernels, or is added to them."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from agent.llm.edits.matching import ELISION, BadReply
from flatten.kit import LIBRARY_CLASSES, library_lines
from flatten.kit.library import INCLUDE
from flatten.store.rank_files import kit_beside

_INERT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.S)
_DECLARES = re.compile(r'extern "C"|^(constexpr|static|inline|typedef|struct|template|namespace|#define)\b', re.M)
_SCOPE = re.compile(r"(extern|namespace[\s\w]*?)\s*\{")
_CONDITIONAL = re.compile(r"\s*#\s*(if|el|endif|pragma|undef)")
_DIRECTIVE = re.compile(r"\s*#(?:\\\n|[^\n])*")
_NOT_THE_NAME = re.compile(
    r"__attribute__\s*\(\(.*?\)\)(?!\))|(?:alignas|KERNEL|__launch_bounds__)\s*\([^)]*\)|template\s*<[^>]*>|\[[^\]]*\]",
    re.S,
)


class _Definition(NamedTuple):
    name: str
    parameters: str
    """Their types."""
    start: int
    stop: int
    is_function: bool


def is_kernel_source(code: str) -> bool:
    """Whether the block is whole definitions, and not lines that the prose talks about."""
    return bool(_DECLARES.search(code)) or any(each.is_function for each in _definitions(code))


def is_cuda(code: str) -> bool:
    return bool(re.search(r"\b(__global__|__device__|DEVICE)\b|\bKERNEL\(", _blanked(code)))


def merge_kernels(lines: list[str], code: str, file_name: str, what: str) -> list[str]:
    code = code.replace(INCLUDE, "")
    given = list(_definitions(code))
    if not given or _blanked(code)[given[-1].stop :].strip():
        raise BadReply(f"{what} ends within a definition, or its braces do not match.")
    if ELISION.search(code) or re.search(r"^\s*\.\.\.\s*$", code, re.M):
        raise BadReply(f"{what} leaves code out. Write each function whole, or use SEARCH/REPLACE.")
    if "'''" in code:
        raise BadReply(f"{what} holds ''', which would end the string that it goes into.")
    text = _with_library("\n".join(lines), file_name, LIBRARY_CLASSES["cuda" if is_cuda(code) else "cpu"])
    sources = list(re.finditer(rf"'''\s*{re.escape(INCLUDE)}\n(.*?)'''", text, re.S))
    if not sources:
        raise BadReply(f"{what} has no place: the file's C++ is not in r''' quotes. Use SEARCH/REPLACE.")
    names = {each.name for each in _members(code)}
    found = max(sources, key=lambda source: len(names & {each.name for each in _members(source[1])}))
    source = found[1]
    present = list(_members(source))
    # What is new goes before the first of the replaced definitions that follow it, which may need it.
    slot, changes = len(source.rstrip()), []
    for each in reversed(given):
        members = list(_members(code, each.start, each.stop))
        olds = [old for member in members if (old := _replaced(member, present, list(_members(code))))]
        present = [other for other in present if other not in olds]
        new = code[each.start : each.stop].strip()
        if olds and members == [each]:  # it takes the old one's place, in whatever block that is
            changes.append((olds[0].start, olds[0].stop, new))
        tops = [top.start for top in _definitions(source) for old in olds if top.start <= old.start < top.stop]
        slot = min([slot, *tops])
        if not (olds and members == [each]):
            changes += [*((old.start, old.stop, "") for old in olds), (slot, slot, new)]
    for start, stop, new in sorted(changes, key=lambda change: (-change[0], -change[1])):
        source = source[:start] + (new and f"\n\n{new}") + source[stop:]
    return f"{text[: found.start(1)]}\n{source.strip()}\n{text[found.end(1) :]}".split("\n")


def _with_library(text: str, file_name: str, library_class: str) -> str:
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
    lines[at:at] = [*library_lines("KERNELS", "library", "", kit_beside(file_name), library_class), "", ""]
    return "\n".join(lines)


def _blanked(code: str) -> str:
    """Of the same length, with spaces for comments and literals."""
    return _INERT.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), code)


def _replaced(new: _Definition, present: list[_Definition], given: list[_Definition]) -> _Definition | None:
    """Of overloads, the one with the same parameters. A lone function may change its parameters."""
    same = [each for each in present if new.name and each.name == new.name]
    is_lone = len(same) == 1 == sum(each.name == new.name for each in given)
    return same[0] if is_lone else next((each for each in same if each.parameters == new.parameters), None)


def _members(code: str, start: int = 0, stop: int | None = None) -> Iterator[_Definition]:
    """The definitions, with those inside `extern "C" {}` and namespaces in place of these."""
    bare = _blanked(code)
    for each in _definitions(code, start, stop):
        if bare[each.start : each.stop].strip() and _SCOPE.match(bare[each.start : each.stop].strip()):
            yield from _members(code, bare.index("{", each.start) + 1, bare.rindex("}", each.start, each.stop))
        else:
            yield each


def _definitions(code: str, start: int = 0, limit: int | None = None) -> Iterator[_Definition]:
    """What stands at the top level. Each starts where the last one stops, and so has the comments above it."""
    bare = _blanked(code)[:limit]
    while stop := _end(bare, start):
        text = bare[start:stop].strip()
        head = re.split(r"[{=;]", _NOT_THE_NAME.sub(_kept_word, text))[0].strip()
        before, _, parameters = head.partition("(")
        words = re.findall(r"\w+", before)
        is_function = len(words) > 1 and "(" in head and text.endswith("}")
        if _CONDITIONAL.match(text) or not words:
            name = ""  # it replaces nothing
        elif head.startswith("#") or ("(" in head and not is_function):  # a prototype is known by its text
            name = f"#{words[1]}" if words[0] == "define" and words[1:] else code[start:stop].strip()
        else:
            name = words[-1]
        comment = re.match(r"[ \t]*//[^\n]*", code[stop:limit])
        stop += comment.end() if comment else 0
        yield _Definition(name, re.sub(r"\s|\b\w+\s*(?=[,)])", "", parameters), start, stop, is_function)
        start = stop


def _kept_word(found: re.Match[str]) -> str:
    """The kit's KERNEL(threads) stands for a return type."""
    return "void " if found[0].startswith("KERNEL") else ""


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
