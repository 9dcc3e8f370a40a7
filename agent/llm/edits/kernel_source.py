"""Blocks of C++ definitions: each replaces the one of its name in the file's kernels, or is added to them."""

import ast
import re

from agent.llm.edits.cpp import CppSource, Definition, members
from agent.llm.edits.matching import ELISION, BadReply
from flatstep.files.rank_files import kit_beside
from flatten.kit import LIBRARY_CLASSES, library_lines
from flatten.kit.library import INCLUDE

_DECLARES = (
    'extern "C"',
    "constexpr ",
    "static ",
    "inline ",
    "typedef ",
    "struct ",
    "enum ",
    "template",
    "namespace",
    "#define",
)


def is_kernel_source(code: str) -> bool:
    """Whether the block is whole definitions, and not lines that the prose talks about."""
    return any(line.startswith(_DECLARES) for line in code.split("\n")) or CppSource(code).defines_a_function


def kernel_strings(text: str) -> list[re.Match[str]]:
    """The strings of a file that include the kit. The first group of each is the C++ below that."""
    return list(re.finditer(rf"'''\s*{re.escape(INCLUDE)}\n(.*?)'''", text, re.S))


def merge_kernels(lines: list[str], code: str, file_name: str, what: str) -> list[str]:
    code = code.replace(INCLUDE, "")
    given = CppSource(code)
    if not given.is_whole:
        raise BadReply(f"{what} ends within a definition, or its braces do not match.")
    if ELISION.search(code) or re.search(r"^\s*\.\.\.\s*$", code, re.M):
        raise BadReply(f"{what} leaves code out. Write each function whole, or use SEARCH/REPLACE.")
    if "'''" in code:
        raise BadReply(f"{what} holds ''', which would end the string that it goes into.")
    text = _with_library("\n".join(lines), file_name, LIBRARY_CLASSES["cuda" if given.is_cuda else "cpu"])
    if not (sources := kernel_strings(text)):
        raise BadReply(f"{what} has no place: the file's C++ is not in r''' quotes. Use SEARCH/REPLACE.")
    names = {each.name for each in members(given.definitions)}
    found = max(sources, key=lambda each: len(names & {old.name for old in members(CppSource(each[1]).definitions)}))
    source = found[1]
    tops = CppSource(source).definitions
    present = members(tops)
    # What is new goes before the first of the replaced definitions that follow it, which may need it.
    slot, changes = len(source.rstrip()), []
    for each in reversed(given.definitions):
        olds = [old for member in members([each]) if (old := _replaced(member, present, members(given.definitions)))]
        present = [other for other in present if other not in olds]
        new = code[each.start : each.stop].strip()
        slot = min([slot, *(top.start for top in tops for old in olds if top.start <= old.start < top.stop)])
        if olds and each.inside is None:  # it takes the old one's place, in whatever block that is
            changes.append((olds[0].start, olds[0].stop, new))
        else:
            changes += [*((old.start, old.stop, "") for old in olds), (slot, slot, new)]
    for start, stop, new in sorted(changes, key=lambda change: (-change[0], -change[1])):
        source = source[:start] + (new and f"\n\n{new}") + source[stop:]
    return f"{text[: found.start(1)]}\n{source.strip()}\n{text[found.end(1) :]}".split("\n")


def common_ground(before: str, first: str, second: str, file_name: str, device_type: str) -> str:
    """`before`, for merging two edits of it. If both gave it its first kernels, it gets the library that both added.

    Otherwise the merged file would have two libraries of one name, and one would hide the other's kernels.
    """
    if INCLUDE in before or INCLUDE not in first or INCLUDE not in second:
        return before
    return _with_library(before, file_name, LIBRARY_CLASSES[device_type]).replace(f"{INCLUDE}\n\n\n", f"{INCLUDE}\n")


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


def _replaced(new: Definition, present: list[Definition], given: list[Definition]) -> Definition | None:
    """Of overloads, the one with the same parameters. A lone function may change its parameters."""
    same = [each for each in present if new.name and each.name == new.name]
    is_lone = len(same) == 1 == sum(each.name == new.name for each in given)
    return same[0] if is_lone else next((each for each in same if each.parameters == new.parameters), None)
