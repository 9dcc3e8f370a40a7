"""Views as addresses: to a kernel a view is a place in another tensor's memory."""

from typing import Any, NamedTuple

from agent.compiler.program import Function, Statement
from flatstep.files.layout import Layout
from flatstep.files.size import Point


class Address(NamedTuple):
    """Where a view starts."""

    base: str
    offset: int
    """In elements."""


def find_views(function: Function, namespace: dict[str, Any]) -> dict[str, Address]:
    """Where each view starts, in the first tensor of its chain."""
    views: dict[str, Address] = {}
    for statement in function.statements:
        op, layouts = function.op(statement), function.layouts
        if not (op and op.source and op.is_pure and op.may_alias) or op.name == "as_strided":
            continue
        if "Constant" in repr(op) or repr(op).count("Variable") > 1 or not set(statement.writes) <= layouts.keys():
            continue  # a constant may differ by rank
        if starts := _starts(statement, op.source, layouts[op.source], namespace, {}):
            base, offset = views.get(op.source, (op.source, 0))
            if function.sizes.names and any(starts.values()):
                found = [
                    _starts(statement, op.source, layouts[op.source].at(x), namespace, x)
                    for x in function.sizes.samples
                ]
                fitted = {name: function.sizes.number([each.get(name, -1) for each in found]) for name in starts}
                starts = {name: start for name, start in fitted.items() if start is not None}
            views |= {name: Address(base, offset + start) for name, start in starts.items()}
    return views


def _starts(
    statement: Statement, source: str, layout: Layout, namespace: dict[str, Any], sizes: Point
) -> dict[str, int]:
    """Of the statement's results that are views of `source`."""
    tensor = layout.on_meta()
    values = {source: tensor, **sizes}
    try:
        exec(statement.code, namespace, values)
    except (RuntimeError, NotImplementedError, IndexError):
        return {}  # the op needs real values, which meta tensors lack
    return {
        name: int(values[name].storage_offset())
        for name in statement.writes
        if values[name].untyped_storage() is tensor.untyped_storage() and values[name].dtype == tensor.dtype
    }
