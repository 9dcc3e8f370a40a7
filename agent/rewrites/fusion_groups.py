"""Find the statements of a function that one kernel can stand for."""

import math
from dataclasses import dataclass, replace

from agent.compiler.ops import RELAYOUTS, Op
from agent.compiler.program import Function, Statement
from agent.rewrites.elements import VIEWS, Rule, rule_for
from agent.rewrites.loops import Kernel

_MOST_STATEMENTS = 32


@dataclass
class Group:
    statements: list[Statement]
    last: Statement
    """The kernel is called in place of this one."""
    kernel: Kernel
    arguments: list[str]
    results: list[str]
    """The kernel's inputs and outputs, or where it absorbed a view, the tensor on the far side of that."""
    ops: list[str]


def find_groups(function: Function) -> list[Group]:
    """Each group can be fused whether or not the others are."""
    return _Finder(function).groups()


class _Finder:
    def __init__(self, function: Function) -> None:
        self._function, self._layouts = function, function.layouts
        self._users = function.users()
        self._makers = {name: statement for statement in function.statements for name in statement.writes}
        self._positions = {statement: number for number, statement in enumerate(function.statements)}
        self._taken: set[Statement] = set()
        self._ops: dict[Statement, Op] = {}
        self._rules: dict[Statement, Rule] = {}
        for statement in function.statements:
            op, layout = function.op(statement), self._layouts.get(statement.target or "")
            if op and layout:
                self._ops[statement] = op = self._out_of_place(statement, op)
                if (op.name in VIEWS or layout.is_dense) and (rule := rule_for(op, layout, self._layouts)):
                    self._rules[statement] = rule

    def groups(self) -> list[Group]:
        groups = []
        for last in reversed(self._function.statements):
            if last in self._rules and last not in self._taken and self._ops[last].name not in VIEWS:
                group = self._describe(self._grow(last), last)
                if group.results:
                    self._taken.update(group.statements)
                    groups.append(group)
        return groups[::-1]

    def _out_of_place(self, statement: Statement, op: Op) -> Op:
        """`x.add_(y)` is `x + y` if x is a new tensor that nothing else reads."""
        maker = self._makers.get(op.source or "")
        made_by = self._function.op(maker) if maker else None
        is_private = (
            made_by and made_by.is_pure and not made_by.may_alias and self._users[op.source or ""] == [statement]
        )
        return replace(op, name=op.name.removesuffix("_")) if is_private else op

    def _grow(self, last: Statement) -> list[Statement]:
        """Walk back from `last`, taking each statement whose work can wait until there."""
        members, end = [last], self._positions[last]
        for statement in reversed(self._function.statements[:end]):
            if len(members) == _MOST_STATEMENTS:
                break
            if statement not in self._rules:  # an in-place op that has a rule writes to its own tensor alone
                if self._function.may_write(statement):
                    break
                continue
            users = self._users[statement.writes[0]]
            others = [user for user in users if user not in members]
            can_wait = all(self._positions[user] > end for user in others)
            is_view = self._ops[statement].name in VIEWS
            if statement not in self._taken and len(others) < len(users) and can_wait and not (is_view and others):
                members.insert(0, statement)
        return members

    def _describe(self, members: list[Statement], last: Statement) -> Group:
        made = [member.writes[0] for member in members]
        reads = (name for member in members for name in member.reads if name in self._layouts)
        inputs = [name for name in dict.fromkeys(reads) if name not in made]
        outputs = [name for name in made if any(user not in members for user in self._users[name])]
        statements, arguments, results = list(members), [], []
        # A view that only changes how memory is read costs a kernel nothing.
        for name in inputs:
            maker = self._makers.get(name)
            source = self._relaid(maker) if maker else None
            absorbs = maker and source and source not in made and all(user in members for user in self._users[name])
            statements[:0] = [maker] if maker and absorbs else []
            arguments.append(source if source and absorbs else name)
        for name in outputs:
            user, *more = (user for user in self._users[name] if user not in members)
            absorbs = not more and self._relaid(user) == name
            statements += [user] if absorbs else []
            results.append(user.writes[0] if absorbs else name)
        rules = {member.writes[0]: self._rules[member] for member in members}
        ops = [self._ops[member].name for member in members]
        statements.sort(key=self._function.statements.index)
        return Group(statements, last, Kernel(inputs, outputs, rules, self._layouts), arguments, results, ops)

    def _relaid(self, statement: Statement) -> str | None:
        """The tensor of which this statement makes a view with the same elements."""
        op = self._ops.get(statement)
        if statement in self._taken or not (op and op.name in RELAYOUTS and op.source):
            return None
        view, source = self._layouts[statement.writes[0]], self._layouts[op.source]
        return op.source if (view.dtype, math.prod(view.shape)) == (source.dtype, math.prod(source.shape)) else None
