"""Which statements of a function must come before which."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from agent.compiler.program import Function, Statement
from agent.compiler.views import Address


class Dependencies:
    """Statements wait for their inputs. Those with an effect keep their order, and nothing passes one that writes."""

    def __init__(self, function: Function, views: Mapping[str, Address], harmless: Collection[Statement]) -> None:
        """The `harmless` statements count as pure."""
        self._statements, self._views = function.statements, views
        self._makers = {name: statement for statement in function.statements for name in statement.writes}
        self._effects: dict[Statement, list[Statement]] = {}
        self.stretch: dict[Statement, int] = {}
        """How many statements that may write lie before each."""
        barrier, effect, since, stretch = list[Statement](), list[Statement](), list[Statement](), 0
        for statement in function.statements:
            self.stretch[statement] = stretch
            if statement not in harmless and (function.may_write(statement) or statement.returns):
                self._effects[statement] = [*barrier, *since]
                barrier, effect, since, stretch = [statement], [], [], stretch + 1
                continue
            self._effects[statement] = list(barrier)
            if statement not in harmless and statement.code and not function.is_pure(statement):
                self._effects[statement] += effect
                effect = [statement]
            since.append(statement)

    def of_group(self, members: Iterable[Statement]) -> list[Statement]:
        """What a kernel waits for. It reads through views, so it needs only the tensors under them."""
        return [each for member in members for each in self._of(member, through_views=True)]

    def is_circular(self, members: Sequence[Statement], groups: Mapping[Statement, Sequence[Statement]]) -> bool:
        """Whether a kernel of `members` would wait for something that waits for it, given the other `groups`."""
        inside, seen = set(members), set[Statement]()
        pending = [each for each in self.of_group(members) if each not in inside]
        while pending:
            statement = pending.pop()
            if statement in inside:
                return True
            if statement not in seen and self.stretch[statement] == self.stretch[members[0]]:
                seen.update(groups.get(statement, [statement]))
                pending += self.of_group(groups[statement]) if statement in groups else self._of(statement)
        return False

    def ordered(self, groups: Iterable[Sequence[Statement]]) -> list[Statement]:
        """The statements, with each group's last standing for it. A group stays there unless it is needed earlier."""
        group_of = {member: group for group in groups for member in group}
        placed: dict[Statement, None] = {}
        numbers = {statement: number for number, statement in enumerate(self._statements)}

        def place(statement: Statement) -> None:
            group = group_of.get(statement, [statement])
            if group[-1] not in placed:
                needed = self.of_group(group) if statement in group_of else self._of(statement)
                for each in sorted(set(needed) - set(group), key=numbers.__getitem__):
                    place(each)
                placed[group[-1]] = None

        for statement in self._statements:
            is_view = any(name in self._views for name in statement.writes)
            # A view of a value that is yet to be made waits until something reads it.
            waits = is_view and any(group_of.get(each, [each])[-1] not in placed for each in self._of(statement))
            if statement is group_of.get(statement, [statement])[-1] and not waits:
                place(statement)
        return list(placed)

    def _of(self, statement: Statement, through_views: bool = False) -> list[Statement]:
        names = (self._views[name].base if through_views and name in self._views else name for name in statement.reads)
        return [*(self._makers[name] for name in names if name in self._makers), *self._effects[statement]]
