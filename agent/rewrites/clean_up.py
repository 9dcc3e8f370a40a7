"""Drop views that change nothing, chains of views, repeated subexpressions and dead code."""

import ast
import math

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


_Ends = list[tuple[Function, Statement]]


def _handovers(program: Program) -> list[tuple[_Ends, _Ends]]:
    """The statements `saved[key] = [names]` and `[names] = saved.pop(key)`, grouped by their names."""
    found: dict[str, tuple[_Ends, _Ends]] = {}
    uses = 0
    for function in program.functions:
        for statement in function.statements:
            match statement.node:
                case ast.Assign([ast.Subscript(ast.Name("saved"))], ast.List(items)):
                    end = 0
                case ast.Assign([ast.List(items)], ast.Call(ast.Attribute(ast.Name("saved"), "pop"))):
                    end = 1
                case _:
                    continue
            if all(isinstance(item, ast.Name) for item in items):
                found.setdefault(", ".join(map(ast.unparse, items)), ([], []))[end].append((function, statement))
                uses += 1
    # If anything else looks into `saved`, or an end has no partner, positions must stay as they are.
    accesses = [node for node in ast.walk(program.tree) if isinstance(node, ast.Subscript | ast.Attribute)]
    if uses != sum(ast.unparse(node.value) == "saved" for node in accesses):
        return []
    return list(found.values()) if all(stores and pops for stores, pops in found.values()) else []


def _save_each_value_once(stores: _Ends, pops: _Ends) -> None:
    lists = {tuple(map(ast.unparse, statement.node.value.elts)) for _, statement in stores}  # type: ignore[attr-defined]
    if len(lists) > 1:
        return
    values = lists.pop()
    distinct = list(dict.fromkeys(values))
    for _, statement in stores:
        statement.set_code(f"{statement.code.rpartition(' = ')[0]} = [{', '.join(distinct)}]")
    for function, statement in pops:
        old = dict(zip(statement.writes, values, strict=True))
        taken = {name for each in function.statements for name in (*each.reads, *each.writes)}
        new: dict[str, str] = {}
        for name, value in old.items():  # the name that forward uses, unless backward has one like it
            new.setdefault(value, value if value == name or value not in taken else name)
        renames = {name: new[value] for name, value in old.items()}
        function.layouts.update({renames[name]: function.layouts[name] for name in old if name in function.layouts})
        kept = {renames[name] for name in old if name not in function.released}
        function.released = (function.released | set(new.values())) - kept
        statement.set_code(f"[{', '.join(new.values())}] = {statement.code.partition(' = ')[2]}")
        for each in function.statements:
            each.rename(renames)
