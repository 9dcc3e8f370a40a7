"""Code blocks of top-level definitions: each replaces the one of its name, or is added."""

import ast
import re
import textwrap
from functools import partial

from agent.llm.edits.cpp import CppSource
from agent.llm.edits.kernel_source import is_kernel_source, merge_kernels
from agent.llm.edits.matching import CLOSED, ELISION, BadReply, Edit, check_heading
from agent.llm.edits.merging import is_base
from agent.llm.edits.named_rewrite import is_call
from agent.llm.edits.search_replace import SEARCH
from agent.llm.edits.unified_diff import is_file_header
from flatstep.files.rank_files import CONSTANTS_BEGIN

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+]*).*")
_CPP = ("c", "cc", "cpp", "c++", "cxx", "h", "hpp", "cu", "cuda")
_DEFINES = re.compile(r"^(def |class |import |from \S+ import |[A-Z][A-Z0-9_]* = |\w+ = \w+\.kernel\()", re.M)


def parse_definitions(lines: list[str], start: int, file_name: str) -> tuple[list[Edit], int] | None:
    fence = _FENCE.fullmatch(lines[start])
    if not fence:
        return None
    closings = (i for i in range(start + 1, len(lines)) if lines[i].strip().startswith(fence[1]))
    end = next(closings, len(lines))
    inside = range(start + 1, end)
    code = textwrap.dedent("\n".join(lines[start + 1 : end]))
    what, language = f"The code block at line {start + 1} of the reply", fence[2].lower()
    if language == "diff" or code.startswith(("--- ", "@@")):  # it may be indented, as in a list
        margin = lines[start][: lines[start].index(fence[1])]
        if all(line.startswith(margin) or not line.strip() for line in lines[start + 1 : end]):
            lines[start + 1 : end] = [line[len(margin) :] for line in lines[start + 1 : end]]
    if language in ("markdown", "md"):  # a wrapping of the whole reply
        end = max((i for i in range(start, len(lines)) if lines[i].strip() == fence[1]), default=len(lines))
    if language in ("markdown", "md") or any(_starts_another_form(lines, i) for i in inside):
        if end < len(lines):
            lines[end] = CLOSED  # another edit form reads this block, and its closing fence opens no new one
        return None
    is_python = language.startswith("py") or bool(_DEFINES.search(code) and not code.startswith('extern "C"'))
    is_cpp = language in _CPP or (not is_python and ('extern "C"' in code or CppSource(code).is_cuda))
    if is_cpp and not is_kernel_source(code):
        return [], end + 1
    if not is_cpp and not _DEFINES.search(code):
        return [partial(_merge_if_known, code=code)], end + 1
    if end == len(lines):
        raise BadReply(f"{what} is never closed.")
    check_heading(lines, start, file_name)
    return [
        partial(merge_kernels, file_name=file_name, code=code, what=what)
        if is_cpp
        else partial(_apply, code=code, what=what)
    ], end + 1


def _apply(lines: list[str], code: str, what: str) -> list[str]:
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError) as error:
        raise BadReply(f"{what} is not valid Python: {error}") from None
    is_elided = any(isinstance(node, ast.Expr) and ast.unparse(node) == "..." for node in ast.walk(tree))
    if is_elided or ELISION.search(code):
        raise BadReply(f"{what} leaves code out. Write each function whole, or use SEARCH/REPLACE.")
    if CONSTANTS_BEGIN in code and "step" in map(_name, tree.body):
        return code.split("\n")
    return _merge(lines, code, tree)


def _starts_another_form(lines: list[str], at: int) -> bool:
    line = lines[at]
    return (
        bool(SEARCH.fullmatch(line))
        or line.startswith("@@")
        or is_file_header(lines, at)
        or is_call(line)
        or is_base(line)
    )


def _name(node: ast.stmt) -> str:
    """What identifies a statement: the name that it defines, or else its text."""
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)):
            return name
        case ast.Assign([target]):
            return ast.unparse(target)
    return ast.unparse(node)


def _span(node: ast.stmt) -> slice:
    return slice(min(each.lineno for each in (node, *getattr(node, "decorator_list", []))) - 1, node.end_lineno)


def _merge_if_known(lines: list[str], code: str) -> list[str]:
    """Plain assignments are an edit if they assign a top-level name, and else a snippet that prose talks about."""
    try:
        tree, present = ast.parse(code), set(map(_name, ast.parse("\n".join(lines)).body))
    except (SyntaxError, ValueError):
        return lines
    is_edit = any(isinstance(node, ast.Assign) and _name(node) in present for node in tree.body)
    return _merge(lines, code, tree) if is_edit else lines


def _merge(lines: list[str], code: str, tree: ast.Module) -> list[str]:
    try:
        body = ast.parse("\n".join(lines)).body
    except SyntaxError as error:
        raise BadReply(f"The edits before the code block leave the file invalid: {error}") from None
    present, given = {_name(node): node for node in body}, code.split("\n")
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    after_imports = (imports[0].end_lineno or 0) if imports else 0
    # New code goes before `step`, or before an earlier statement that needs it while the file loads.
    slot = _span(present["step"]).start if "step" in present else len(lines)
    changes: list[tuple[int, int, list[str]]] = []
    for node in reversed(tree.body):
        text, old = given[_span(node)], present.get(_name(node))
        if old:
            span = _span(old)
            changes.append((span.start, span.stop, text))
            if not isinstance(node, ast.FunctionDef | ast.Import | ast.ImportFrom) or getattr(
                node, "decorator_list", []
            ):
                slot = min(slot, span.start)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            changes.append((after_imports, after_imports, text))
        else:
            changes.append((slot, slot, [*text, "", ""]))
    lines = list(lines)
    for start, stop, text in sorted(changes, key=lambda change: (-change[0], -change[1])):
        lines[start:stop] = text
    return lines
