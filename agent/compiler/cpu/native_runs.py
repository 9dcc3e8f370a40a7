"""Order a function's statements so that those which C++ can stand for come in long runs."""

import ast
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent.compiler.program import Function, Statement

# A run's results are all made at its start and its scratch memory is kept, so this bounds what it adds to the peak.
_MOST_BYTES = 64 << 20
_MOST_STATEMENTS = 160


class Address(NamedTuple):
    base: str
    offset: int
    """In elements."""


@dataclass
class Run:
    members: list[Statement] = field(default_factory=list)
    made: set[str] = field(default_factory=set)
    nbytes: int = 0


def find_views(function: Function, namespace: dict[str, Any]) -> dict[str, Address]:
    """Where each view starts, in the first tensor of its chain. To C++ a view is just that address."""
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
            continue  # it needs the values
        base, offset = views.get(op.source, (op.source, 0))
        for name in statement.writes:
            if values[name].untyped_storage() is source.untyped_storage() and values[name].dtype == source.dtype:
                views[name] = Address(base, offset + int(values[name].storage_offset()))
    return views


def schedule(function: Function, native: Container[Statement], views: dict[str, Address]) -> list[Statement | Run]:
    """A statement in the midst of a run moves before it, or after it if it needs the run. A write ends the run."""
    ordered: list[Statement | Run] = []
    run, later, waiting = Run(), list[Statement](), set[str]()

    def end_run() -> None:
        nonlocal run
        ordered.extend([run, *later] if run.members else later)
        run = Run()
        later.clear()
        waiting.clear()

    for statement in function.statements:
        if statement in native:
            nbytes = sum(function.layouts[name].nbytes for name in statement.writes)
            is_full = run.nbytes + nbytes > _MOST_BYTES or len(run.members) == _MOST_STATEMENTS
            if is_full or any(views.get(name, [name])[0] in waiting for name in statement.reads):
                end_run()
            run.members.append(statement)
            run.made.update(statement.writes)
            run.nbytes += nbytes
        elif not _can_move(function, statement):
            end_run()
            ordered.append(statement)
        elif run.made.isdisjoint(statement.reads) and waiting.isdisjoint(statement.reads):
            ordered.append(statement)
        else:
            later.append(statement)
            waiting.update(statement.writes, {"grads", "saved"}.intersection(statement.reads))
    end_run()
    return ordered


def _can_move(function: Function, statement: Statement) -> bool:
    op = function.op(statement)
    return op.is_pure if op else not (function.may_write(statement) or isinstance(statement.node, ast.Return))
