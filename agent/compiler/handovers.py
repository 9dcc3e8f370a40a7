"""How a forward function hands values to its backward: `saved[key] = [names]`, and `[names] = saved.pop(key)`."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agent.compiler.program import Function, Program, Statement


class End(NamedTuple):
    """One of the two statements."""

    function: Function
    statement: Statement
    stores: bool
    key: str
    names: list[str]


def find_ends(program: Program) -> list[End]:
    """None at all if anything else looks into `saved`, since positions must then stay as they are."""
    ends = [end for function in program.functions for end in _ends_of(function)]
    accesses = [node for node in ast.walk(program.tree) if isinstance(node, ast.Subscript | ast.Attribute)]
    return ends if len(ends) == sum(ast.unparse(node.value) == "saved" for node in accesses) else []


def _ends_of(function: Function) -> Iterator[End]:
    for statement in function.statements:
        match statement.node:
            case ast.Assign([ast.Subscript(ast.Name("saved"), key)], ast.List(items)):
                stores = True
            case ast.Assign([ast.List(items)], ast.Call(ast.Attribute(ast.Name("saved"), "pop"), [key])):
                stores = False
            case _:
                continue
        if all(isinstance(item, ast.Name) for item in items):
            yield End(function, statement, stores, ast.unparse(key), list(map(ast.unparse, items)))


@dataclass
class Handover:
    """A store, and the one pop that takes its values."""

    store: End
    pop: End

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Each value's name in forward and in backward."""
        return list(zip(self.store.names, self.pop.names, strict=True))

    def set_pairs(self, pairs: Sequence[tuple[str, str]]) -> None:
        forward, backward = self.store.function, self.pop.function
        for ours, theirs in set(pairs) - set(self.pairs):
            if ours in forward.layouts:
                backward.layouts[theirs] = forward.layouts[ours]
            backward.released.add(theirs)
        forward.released.update(set(self.store.names) - {ours for ours, _ in pairs})
        self.store.names[:], self.pop.names[:] = ([pair[side] for pair in pairs] for side in (0, 1))
        self.store.statement.set_code(f"saved[{self._key_as_written}] = [{', '.join(self.store.names)}]")
        self.pop.statement.set_code(f"[{', '.join(self.pop.names)}] = saved.pop({self._key_as_written})")

    @property
    def _key_as_written(self) -> str:
        return self.store.key.replace("'", '"')


def find_handovers(program: Program) -> list[Handover]:
    """The ends whose key and layouts leave no doubt that they belong together."""
    alike: dict[object, list[End]] = {}
    for end in find_ends(program):
        alike.setdefault((end.key, *map(end.function.layouts.get, end.names)), []).append(end)
    pairs = (sorted(ends, key=lambda end: not end.stores) for ends in alike.values())
    return [Handover(*ends) for ends in pairs if [end.stores for end in ends] == [True, False]]
