"""The kernel sources that a rank file builds as it is loaded, found without running it."""

import ast
from dataclasses import dataclass, field

from flatten.kit import LIBRARY_CLASSES

_DEVICE_TYPES = {name: device_type for device_type, name in LIBRARY_CLASSES.items()}


@dataclass(frozen=True)
class KernelSource:
    """What one of the kit's libraries is built from."""

    device_type: str
    text: str
    line: int = field(compare=False)
    """Of the statement that builds it."""


def kernel_sources(code: str) -> list[KernelSource]:
    """Those that are plain text, and built at the top level. Text that the file computes is left to the gate."""
    texts: dict[str, str] = {}
    classes: dict[str, str] = {}
    found = []
    for statement in ast.parse(code).body:
        name = ""
        text = device_type = None
        match statement:
            case ast.Assign([ast.Name(name)], ast.Subscript(ast.Call(), ast.Constant(str(key)))):
                device_type = _DEVICE_TYPES.get(key)  # as in runpy.run_path(...)["Library"]
            case ast.Assign(_, ast.Call(ast.Name(called), [argument])) if called in classes:
                if source := _text(argument, texts):
                    found.append(KernelSource(classes[called], source, statement.lineno))
            case ast.Assign([ast.Name(name)], value):
                text = _text(value, texts)
            case ast.AugAssign(ast.Name(name), operator, value):
                text = _text(ast.BinOp(ast.Name(name), operator, value), texts)
        for rebound in _names_bound_by(statement):
            texts.pop(rebound, None)
            classes.pop(rebound, None)
        if name and text is not None:
            texts[name] = text
        if name and device_type:
            classes[name] = device_type
    return found


def _text(node: ast.expr, texts: dict[str, str]) -> str | None:
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.Name(name):
            return texts.get(name)
        case ast.BinOp(left, ast.Add(), right):
            first, second = _text(left, texts), _text(right, texts)
            return None if first is None or second is None else first + second
    return None


def _names_bound_by(statement: ast.stmt) -> list[str]:
    """With a function's own variables, which at worst leaves a source to the gate."""
    stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return [getattr(statement, "name", ""), *(node.id for node in stored)]
