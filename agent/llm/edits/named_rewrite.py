"""A line that calls a built-in rewrite: `REWRITE: name(keyword=value)`."""

import ast
import re
from collections.abc import Callable
from typing import Any

from agent.llm.edits.matching import BadReply, Edit
from agent.rewrites import REWRITES
from flatstep.errors import did_you_mean

Rewriter = Callable[[list[str], str, dict[str, Any]], list[str]]
"""Given the file's lines, a rewrite's name and its arguments: the new lines."""

# In other letter case the word also opens sentences, so it counts only before a rewrite's name.
_CALL = re.compile(rf"[\s>*`-]*(?:REWRITE[*`]*:|(?i:rewrite)[*`]*:(?=[\s*`]*({'|'.join(REWRITES)})\b))(?P<call>.*)")


def is_call(line: str) -> bool:
    return bool(_CALL.fullmatch(line))


def parse_call(rewriter: Rewriter, lines: list[str], start: int, _file_name: str) -> tuple[list[Edit], int] | None:
    found = _CALL.fullmatch(lines[start])
    if not found:
        return None
    text = re.sub(r"\s+(\(\w+ [\w ,]*\)|[-:] .*)$", "", found["call"].strip(" \t*`.")).strip("`")  # without an aside
    try:
        match ast.parse(text, mode="eval").body:
            case ast.Name(name):
                arguments = {}
            case ast.Call(ast.Name(name), [], keywords):
                arguments = {str(each.arg): _value(each.value) for each in keywords}
            case _:
                raise ValueError
    except (SyntaxError, ValueError):
        form = "REWRITE: name(keyword=value) with numbers, strings or lists"
        raise BadReply(f"Write {form}, not: {text[:200]}") from None
    if name not in REWRITES:
        raise BadReply(f"There is no rewrite {name}.{did_you_mean(name, REWRITES)} There are {', '.join(REWRITES)}.")
    return [lambda file: rewriter(file, name, arguments)], start + 1


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int(value) | str(value)):
            return value
        case ast.Name(name):
            return name
        case ast.List(items) | ast.Tuple(items):
            return list(map(_value, items))
        case ast.BinOp(ast.Constant(int(left)), ast.LShift() | ast.Pow() as op, ast.Constant(int(right))) if right < 64:
            return left << right if isinstance(op, ast.LShift) else left**right
    raise ValueError
