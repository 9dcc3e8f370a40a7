"""Find the statements of a function that one kernel can stand for."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from agent.compiler.backend import Backend, Rendered
from agent.compiler.dependencies import Dependencies
from agent.compiler.ops import Op
from agent.compiler.program import Function, Statement
from agent.compiler.trees import Kernel, Rule, Unfusable
from agent.compiler.views import find_views
from flatstep.files.size import Inexact


@dataclass(eq=False)
class Group:
    """Statements, and the kernel that may replace them."""

    members: tuple[Statement, ...]
    kernel: Kernel
    rendered: Rendered
    results: list[str]
    """The kernel's outputs, or where all that reads one is a view of the whole of it, that view."""
    statements: list[Statement]
    """The members and their views: what ATen runs to get from the inputs to the results."""
    ops: list[str]


class Grouper:
    """Merges each statement into the groups that read it, from the last to the first. Views are seen through."""

    def __init__(self, function: Function, backend: Backend, namespace: dict[str, Any]) -> None:
        self._function, self._layouts, self._backend = function, function.layouts, backend
        self._users, self.views = function.users(), find_views(function, namespace)
        self._makers = {name: statement for statement in function.statements for name in statement.writes}
        self._numbers = {statement: number for number, statement in enumerate(function.statements)}
        self._ops: dict[Statement, Op] = {}
        self.rules: dict[Statement, dict[str, Rule]] = {}
        """Of the statements that the back end can compute, by the name of each result."""
        for statement in function.statements:
            op = function.op(statement)
            if op and statement.results and all(map(self._is_own_memory, statement.writes)):
                self._ops[statement] = op = self._out_of_place(statement, op)
                layouts = [self._layouts[name] if name else None for name in statement.results]
                if op.is_pure and (rules := backend.rules(op, layouts, self._layouts)):
                    self.rules[statement] = {n: rule for n, rule in zip(statement.results, rules, strict=False) if n}
        self.dependencies = Dependencies(function, self.views, self.rules)

    def groups(self, barred: Collection[Statement] = ()) -> list[Group]:
        """Each group can be fused whether or not the others are."""
        found: dict[Statement, Group] = {}

        def merge(*parts: Collection[Statement]) -> bool:
            members = sorted({member for part in parts for member in part}, key=self._numbers.__getitem__)
            others = {member: group.members for member, group in found.items() if member not in members}
            group = self.describe(members)
            if not group or self.dependencies.is_circular(members, others):
                return False
            found.update(dict.fromkeys(members, group))
            return True

        for statement in reversed(self._function.statements):
            if statement in self.rules and statement not in barred:
                users = [user for name in statement.writes for user in self.readers(name) if user in found]
                readers = list(dict.fromkeys(found[user].members for user in reversed(users)))
                choices = [readers, *([reader] for reader in readers if len(readers) > 1), []]
                any(merge([statement], *chosen) for chosen in choices)
        for first, second in combinations(list(found), 2) if self._backend.shares_loads else ():
            if found[first] is not found[second] and self._large_inputs(found[first]) & self._large_inputs(
                found[second]
            ):
                merge(found[first].members, found[second].members)
        return sorted(set(found.values()), key=lambda group: self._numbers[group.members[-1]])

    def readers(self, name: str) -> Iterator[Statement]:
        """The statements that read the value or a view of it."""
        for user in self._users[name]:
            if self._is_view(user):
                for view in user.writes:
                    yield from self.readers(view)
            else:
                yield user

    def describe(self, members: list[Statement]) -> Group | None:
        """None if no kernel can stand for these statements."""
        stretches = {self.dependencies.stretch[member] for member in members}
        rules = {name: rule for member in members for name, rule in self.rules[member].items()}
        outputs = [name for name in rules if any(reader not in members for reader in self.readers(name))]
        if len(members) > self._backend.most_statements or len(stretches) > 1 or not outputs:
            return None
        reads = [name for member in members for name in member.reads if name in self._layouts]
        inputs = [name for name in dict.fromkeys(map(self.base, reads)) if name not in rules]
        kernel = Kernel(inputs, outputs, rules, self._layouts, self.views, self._function.sizes.highest)
        try:
            rendered = self._backend.render(kernel)
        except (Unfusable, Inexact):
            return None
        results = [self._last_view(name, members) for name in outputs]
        statements = {*members, *(view for name in (*reads, *results) for view in self.views_to(name))}
        ops = [self._ops[member].name for member in members]
        return Group(tuple(members), kernel, rendered, results, sorted(statements, key=self._numbers.__getitem__), ops)

    def base(self, name: str) -> str:
        return self.views[name].base if name in self.views else name

    def views_to(self, name: str) -> list[Statement]:
        """The statements that lead from a tensor to this view of it."""
        if name not in self.views:
            return []
        maker = self._makers[name]
        return [*self.views_to(next(each for each in maker.reads if each in self._layouts)), maker]

    def _is_view(self, statement: Statement) -> bool:
        return bool(statement.writes) and all(name in self.views for name in statement.writes)

    def _is_own_memory(self, name: str) -> bool:
        layout = self._layouts.get(name)
        return bool(layout and layout.is_dense and layout.extent) and name not in self.views

    def _out_of_place(self, statement: Statement, op: Op) -> Op:
        """`x.add_(y)` is `x + y` if x is a new tensor that nothing else reads."""
        maker = self._makers.get(op.source or "")
        made_by = self._function.op(maker) if maker else None
        is_private = (
            made_by and made_by.is_pure and not made_by.may_alias and self._users[op.source or ""] == [statement]
        )
        return replace(op, name=op.name.removesuffix("_")) if is_private else op

    def _large_inputs(self, group: Group) -> set[str]:
        largest = max(math.prod(self._layouts[name].shape) for name in group.kernel.outputs)
        return {name for name in group.kernel.inputs if self._layouts[name].extent >= largest}

    def _last_view(self, name: str, members: list[Statement]) -> str:
        """A kernel can return its output in any dense layout, which saves the call that makes the view."""
        if len(self._users[name]) != 1 or (view := self._users[name][0].target or "") not in self.views:
            return name
        layout, is_read_inside = self._layouts[view], any(reader in members for reader in self.readers(view))
        is_whole = layout.is_dense and layout.extent == self._layouts[name].extent
        return self._last_view(view, members) if is_whole and not is_read_inside else name
