"""Views as addresses: to a kernel a view is a place in another tensor's memory."""

from typing import Any, NamedTuple

from agent.compiler.program import Function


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
        source = layouts[op.source].on_meta()
        values = {op.source: source}
        try:
            exec(statement.code, namespace, values)
        except (RuntimeError, NotImplementedError):
            continue  # the op needs real values, which meta tensors lack
        base, offset = views.get(op.source, (op.source, 0))
        for name in statement.writes:
            if values[name].untyped_storage() is source.untyped_storage() and values[name].dtype == source.dtype:
                views[name] = Address(base, offset + int(values[name].storage_offset()))
    return views
