"""Code that Python, or whatever walks its syntax tree later, would give up on."""

import ast

from agent.llm.edits.matching import BadReply

TOO_DEEP = "is nested too deeply to be read. Split a long sum or chain into several statements, or use a loop."

# ast.unparse takes three of Python's 1,000 frames for each level, and later edits and the rewrites call it.
_MOST_LEVELS = 250


def require_readable(source: str) -> None:
    """Raises `BadReply`. Ordinary syntax errors are left to the gate's static check."""
    if "\0" in source:
        number = source.count("\n", 0, source.index("\0")) + 1
        raise BadReply(f"Line {number} of the patched code holds a null byte.")
    try:
        level: list[ast.AST] = [ast.parse(source)]
    except SyntaxError:
        return
    except (RecursionError, MemoryError):  # the parser's stack overflows with a MemoryError
        raise BadReply(f"The patched code {TOO_DEEP}") from None
    for _ in range(_MOST_LEVELS):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        line = next((node.lineno for node in level if hasattr(node, "lineno")), None)
        raise BadReply(f"Line {line} of the patched code {TOO_DEEP}" if line else f"The patched code {TOO_DEEP}")
