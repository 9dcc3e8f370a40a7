"""Start each collective of tp and ep as early as it can, and wait for it only when nothing else is left to do.

In the backward pass that puts the weight gradients' matmuls beside the collective of the input's gradient. Only the
order of the statements changes, and the collectives keep theirs.
"""

from collections.abc import Sequence
from itertools import groupby

from agent.compiler import NotApplicable
from agent.compiler.program import Program, Statement
from agent.compiler.roles import Role, Roles


def rewrite(program: Program) -> str:
    if "c10d" not in program.namespace:
        raise NotApplicable("the file has no collectives of tp or ep")
    for function in program.functions:
        function.statements = _reordered(function.statements, Roles(program, function))
    return program.render()


def _reordered(statements: list[Statement], roles: Roles) -> list[Statement]:
    """What lies between two barriers stays as it is, unless more work then runs beside a collective."""
    result: list[Statement] = []
    for is_barrier, group in groupby(statements, lambda each: roles[each] is Role.BARRIER):
        old = list(group)
        new = old if is_barrier else _Schedule(old, roles).order()
        result += new if _overlapped_work(new, roles) > _overlapped_work(old, roles) else old
    return result


def _overlapped_work(statements: Sequence[Statement], roles: Roles) -> int:
    under_way = count = 0
    for role in map(roles.__getitem__, statements):
        under_way = max(under_way + (role is Role.COLLECTIVE) - (role is Role.WAIT), 0)  # some wait twice
        count += under_way > 0 and role in (Role.WORK, Role.ORDERED)
    return count


class _Schedule:
    """Of statements that write to no tensor, so that names alone say which needs which."""

    def __init__(self, statements: list[Statement], roles: Roles) -> None:
        self._statements, self._roles = statements, roles
        self._placed: dict[Statement, None] = {}
        self._needs: dict[Statement, set[Statement]] = {}
        makers: dict[str, Statement] = {}
        last: dict[Role, Statement] = {}
        for statement in statements:
            role = roles[statement]
            self._needs[statement] = {makers[name] for name in statement.reads if name in makers}
            if role in (Role.COLLECTIVE, Role.ORDERED) and role in last:
                self._needs[statement].add(last[role])
            last[role] = statement
            # A wait returns its argument, so later lines may use either name.
            makers |= dict.fromkeys([*statement.writes, *(statement.reads[1:] if role is Role.WAIT else ())], statement)

    def order(self) -> list[Statement]:
        for collective in (each for each in self._statements if self._roles[each] is Role.COLLECTIVE):
            self._place(self._with_all_it_needs(collective))
        self._place(set(self._statements))
        return list(self._placed)

    def _with_all_it_needs(self, goal: Statement) -> set[Statement]:
        needed = {goal}
        for statement in reversed(self._statements):
            if statement in needed:
                needed |= self._needs[statement]
        return needed

    def _place(self, chosen: set[Statement]) -> None:
        for statement in self._statements:
            if statement in chosen and statement not in self._placed:
                if self._roles[statement] is Role.WAIT:
                    self._fill_the_time_before(statement)
                self._placed[statement] = None

    def _fill_the_time_before(self, wait: Statement) -> None:
        """With all work that is ready, up to the next collective. That bounds how much longer any value lives."""
        has_passed = False
        for statement in self._statements:
            role, has_passed = self._roles[statement], has_passed or statement is wait
            if role is Role.COLLECTIVE and has_passed:
                return
            if role not in (Role.COLLECTIVE, Role.WAIT) and self._needs[statement] <= self._placed.keys():
                self._placed[statement] = None
