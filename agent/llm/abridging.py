"""Shorten a rank file for a prompt, by showing its cheapest functions by name alone."""

import ast
from collections.abc import Iterator, Mapping

_ENTRIES = ("step", "forward", "backward", "update")
_HIDDEN = "    ...  # not shown"


def abridged(text: str, line_seconds: Mapping[int, float]) -> Iterator[str]:
    """Yields the file with ever more bodies left out. The entry points and the costliest other function stay whole."""
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    bodies = [range(each.lineno + 1, (each.end_lineno or 0) + 1) for each in functions if each.name not in _ENTRIES]
    bodies.sort(key=lambda body: (sum(line_seconds.get(number, 0) for number in body), -len(body)))
    lines = dict(enumerate(text.split("\n"), 1))
    for body in filter(None, bodies[:-1]):
        lines[body[0]] = _HIDDEN
        for number in body[1:]:
            del lines[number]
        yield "\n".join(lines.values())
