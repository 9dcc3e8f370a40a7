"""Drop views that change nothing, chains of views, repeated subexpressions, checks that cannot fail, and dead code."""

import ast
import math

from agent.compiler.handovers import End, find_ends
from agent.compiler.ops import RELAYOUTS, Op
from agent.compiler.program import Function, Program, Statement

_RESHAPES = ("view", "_unsafe_view")


def rewrite(program: Program) -> str:
    handovers = _handovers(program)
    for function in program.functions:
        _simplify(function)
    for stores, pops in handovers:
        _save_each_value_once(stores, pops)
    for function in program.functions:
        _simplify(function)
        _drop_settled_checks(function)
        function.drop_dead_code()
    return program.render()


def _simplify(function: Function) -> None:
    layouts, exposed = function.layouts, _exposed(function)
    replaced: dict[str, str] = {}
    views: dict[str, Op] = {}
    computed: dict[str, str] = {}  # by the text of the op
    for statement in list(function.statements):
        statement.rename(replaced)
        if function.may_write(statement):
            computed = {text: name for text, name in computed.items() if name in views}
        op, name = function.op(statement), statement.target
        if not (op and op.is_pure and name and name in layouts):
            continue
        same = None
        if op.name in RELAYOUTS and op.source and _same_size(function, name, op.source):
            views[name] = op
            same = next((each for each in _ancestors(name, views) if layouts[each] == layouts[name]), None)
            if not same and op.name in _RESHAPES:
                op = views[name] = _reshape_the_first(function, statement, op, views)
        if not same and (name in views or name not in exposed):
            same = computed.setdefault(repr(op), name)
        if same and same != name:
            replaced[name] = same
            function.statements.remove(statement)
            if name not in function.released:
                function.released.discard(same)


def _drop_settled_checks(function: Function) -> None:
    """An `expect` of a value that follows from no input has held once, and so always does.

    transformers has one on its positions. On a GPU it would wait for the device, and rule out a CUDA graph.
    """
    settled: set[str] = set()
    for statement in list(function.statements):
        op, tensors = function.op(statement), {name for name in statement.reads if name not in ("aten", "torch")}
        match statement.node:
            case ast.Expr(ast.Call(ast.Name("expect"))) if tensors - {"expect"} <= settled:
                function.statements.remove(statement)
            case _ if op and op.is_pure and tensors <= settled:
                settled.update(statement.writes)
            case _ if function.may_write(statement) and not tensors.isdisjoint(settled):
                settled.clear()


def _same_size(function: Function, name: str, source: str) -> bool:
    ours, theirs = function.layouts[name], function.layouts[source]
    return ours.dtype == theirs.dtype and math.prod(ours.shape) == math.prod(theirs.shape)


def _ancestors(name: str, views: dict[str, Op]) -> list[str]:
    """What `name` is a view of, the furthest first."""
    source = views[name].source if name in views else None
    return [*_ancestors(source, views), source] if source else []


def _reshape_the_first(function: Function, statement: Statement, op: Op, views: dict[str, Op]) -> Op:
    """A reshape of a reshape is a reshape of the first tensor."""
    source = op.source
    while source in views and views[source].name in _RESHAPES:
        source = views[source].source
    if source == op.source and op.name == "view":
        return op
    shape = list(function.layouts[statement.writes[0]].shape)
    statement.set_code(f"{statement.target} = aten.view.default({source}, {shape})")
    return function.op(statement) or op


def _exposed(function: Function) -> set[str]:
    """Values whose memory may be written to or handed out, so that two of them cannot become one."""
    exposed: set[str] = set()
    for statement in reversed(function.statements):
        op = function.op(statement)
        if not op or op.writes or (op.may_alias and exposed.intersection(statement.writes)):
            exposed.update(statement.reads)
    return exposed


def _handovers(program: Program) -> list[tuple[list[End], list[End]]]:
    """The stores and the pops, grouped by their names. If one has no partner, positions must stay as they are."""
    found: dict[tuple[str, ...], tuple[list[End], list[End]]] = {}
    for end in find_ends(program):
        found.setdefault(tuple(end.names), ([], []))[not end.stores].append(end)
    return list(found.values()) if all(stores and pops for stores, pops in found.values()) else []


def _save_each_value_once(stores: list[End], pops: list[End]) -> None:
    lists = {tuple(map(ast.unparse, statement.node.value.elts)) for _, statement, *_ in stores}  # type: ignore[attr-defined]
    if len(lists) > 1:
        return
    values = lists.pop()
    distinct = list(dict.fromkeys(values))
    for _, statement, *_ in stores:
        statement.set_code(f"{statement.left_side} = [{', '.join(distinct)}]")
    for function, statement, *_ in pops:
        old = dict(zip(statement.writes, values, strict=True))
        taken = {name for each in function.statements for name in (*each.reads, *each.writes)}
        new: dict[str, str] = {}
        for name, value in old.items():  # take forward's name, unless backward already uses that name
            new.setdefault(value, value if value == name or value not in taken else name)
        renames = {name: new[value] for name, value in old.items()}
        function.layouts.update({renames[name]: function.layouts[name] for name in old if name in function.layouts})
        kept = {renames[name] for name in old if name not in function.released}
        function.released = (function.released | set(new.values())) - kept
        statement.set_code(f"[{', '.join(new.values())}] = {statement.expression}")
        for each in function.statements:
            each.rename(renames)
