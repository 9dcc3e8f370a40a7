"""How one element of a result follows from elements in memory: a tree whose leaves are loads.

Equal subtrees are one object, so nodes compare by identity.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Ranges = Sequence[tuple[int, int]]
"""Where each loop begins and ends."""


class Position(NamedTuple):
    """A place along a dimension or in memory: an offset, plus a multiple of the counters of some loops."""

    terms: tuple[tuple[int, int], ...] = ()
    """Each loop's number, and how far one turn of it moves the position."""
    offset: int = 0

    def step(self, loop: int) -> int:
        return dict(self.terms).get(loop, 0)

    def shifted(self, by: int) -> "Position":
        return Position(self.terms, self.offset + by)

    def span(self, ranges: Ranges) -> tuple[int, int]:
        """Its lowest and its highest value."""
        lowest = sum(step * ranges[loop][0] for loop, step in self.terms)
        highest = sum(step * (ranges[loop][1] - 1) for loop, step in self.terms)
        return self.offset + lowest, self.offset + highest

    def text(self, counters: Mapping[int, str]) -> str:
        """In any language like C. A loop that has been merged into the next has no counter."""
        terms = [f"{step} * {counters[n]}" if step != 1 else counters[n] for n, step in self.terms if n in counters]
        if not (terms and self.offset):
            return " + ".join(terms) or str(self.offset)
        return f"{' + '.join(terms)} {'-' if self.offset < 0 else '+'} {abs(self.offset)}"


Index = tuple[Position, ...]


def address_of(index: Index, strides: Sequence[int], offset: int = 0) -> Position:
    steps: dict[int, int] = {}
    for position, stride in zip(index, strides, strict=True):
        offset += position.offset * stride
        for loop, step in position.terms:
            steps[loop] = steps.get(loop, 0) + step * stride
    return Position(tuple(sorted((loop, step) for loop, step in steps.items() if step)), offset)


@dataclass(frozen=True, eq=False)
class Load:
    """One element of a tensor in memory."""

    tensor: str
    address: Position
    bounds: tuple[tuple[Position, int], ...]
    """Positions that can leave their dimension, and its size. Where one does, a `Choice` discards the value."""


@dataclass(frozen=True, eq=False)
class Counter:
    """The value of a position."""

    position: Position


@dataclass(frozen=True, eq=False)
class Apply:
    """A formula, applied to its operands."""

    formula: str
    """From a back end's table, with `{0}` for the first operand. A constant has no operands."""
    operands: tuple["Expression", ...]


@dataclass(frozen=True, eq=False)
class Choice:
    """The first operand where the position is below the border, and the second elsewhere."""

    position: Position
    border: int
    operands: tuple["Expression", ...]


@dataclass(frozen=True, eq=False)
class Reduction:
    """Combines its operands over all turns of the last loop."""

    fold: Hashable
    """The back end's account of how, and in which order."""
    row_start: Position
    """Where the row begins in the tensor that ATen would read, which can decide the order."""
    operands: tuple["Expression", ...]


Expression = Load | Counter | Apply | Choice | Reduction


def operands_of(node: Expression) -> tuple[Expression, ...]:
    return () if isinstance(node, Load | Counter) else node.operands


def walk(roots: Iterable[Expression]) -> list[Expression]:
    """Each node once, after its operands."""
    found: dict[Expression, None] = {}

    def visit(node: Expression) -> None:
        if node not in found:
            for operand in operands_of(node):
                visit(operand)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def positions_of(node: Expression) -> Iterator[Position]:
    if isinstance(node, Load):
        yield node.address
        yield from (position for position, _ in node.bounds)
    elif isinstance(node, Counter | Choice):
        yield node.position
    elif isinstance(node, Reduction):
        yield node.row_start
