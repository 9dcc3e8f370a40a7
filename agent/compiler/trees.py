"""Build the expression trees of a kernel's outputs, over one nest of loops."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent.compiler.expressions import (
    Apply,
    Choice,
    Counter,
    Expression,
    Index,
    Load,
    Position,
    Reduction,
    address_of,
)
from agent.compiler.views import Address
from flatstep.files.layout import Layout

_MOST_ELEMENTS = 4000

Rule = Callable[["Tree", Index], Expression]
"""Gives one element of an op's result."""


class Unfusable(Exception):
    """No kernel that is worth having computes these outputs together."""


@dataclass
class Kernel:
    """What a kernel reads, computes and writes."""

    inputs: list[str]
    outputs: list[str]
    rules: Mapping[str, Rule]
    """For each value that it computes, its outputs included."""
    layouts: Mapping[str, Layout]
    views: Mapping[str, Address] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The named sizes, which it takes after its inputs, each with its highest value."""


class Store(NamedTuple):
    """An element of an output, and where it goes."""

    tensor: str
    address: Position
    value: Expression


class Nest(NamedTuple):
    """Loops and what they store. A reduction runs over the last loop, and a value for a whole row does not use it."""

    sizes: tuple[int, ...]
    stores: list[Store]


class _SplitLoop(Exception):
    """A loop runs across two dimensions of a tensor, so it must become two loops."""


class _AddRowLoop(Exception):
    """The outputs have one element for each row, so no loop runs along the rows yet."""


def build_nest(kernel: Kernel, outputs: Sequence[str]) -> Nest:
    """The loops follow the memory of the largest output."""
    root = max(reversed(outputs), key=lambda name: math.prod(kernel.layouts[name].shape))
    layout = kernel.layouts[root]
    loops: list[tuple[int | None, int]] = [(dim, layout.shape[dim]) for dim in _memory_order(layout)]
    while True:
        tree = Tree(kernel, [size for _, size in loops])
        try:
            return tree.nest(root, _index_of(loops, len(layout.shape)), outputs)
        except _SplitLoop as split:
            loop, inner = split.args
            dim, size = loops[loop]
            if dim is None:
                raise Unfusable from None
            loops[loop : loop + 1] = [(dim, size // inner), (dim, inner)]
        except _AddRowLoop as row:
            loops.append((None, row.args[0]))


def _memory_order(layout: Layout) -> list[int]:
    """Its dimensions that are longer than 1, the outermost first."""
    return sorted((dim for dim, size in enumerate(layout.shape) if size > 1), key=lambda dim: -layout.strides[dim])


def _index_of(loops: list[tuple[int | None, int]], rank: int) -> Index:
    """Given each loop's dimension and size."""

    def position(dim: int) -> Position:
        own = [(loop, size) for loop, (each, size) in enumerate(loops) if each == dim]
        return Position(tuple((loop, math.prod(size for _, size in own[n + 1 :])) for n, (loop, _) in enumerate(own)))

    return tuple(map(position, range(rank)))


class Tree:
    """What rules build their expressions with."""

    def __init__(self, kernel: Kernel, sizes: Sequence[int]) -> None:
        self._kernel, self._sizes = kernel, tuple(sizes)
        self._whole = self._ranges = tuple((0, size) for size in sizes)
        self._nodes: dict[Hashable, Any] = {}
        self._elements: dict[Hashable, Expression] = {}
        self._visits: dict[tuple[tuple[int, ...], Index], None] = {}  # shapes, and indexes that cover them

    def nest(self, root: str, index: Index, outputs: Sequence[str]) -> Nest:
        self.element(root, index)
        stores = []
        for name in outputs:
            layout = self._kernel.layouts[name]
            own = index if name == root else self._index_for(layout, self._kernel.layouts[root], index)
            stores.append(Store(name, address_of(own, layout.strides), self.element(name, own)))
        return Nest(self._sizes, stores)

    def element(self, name: str, index: Index) -> Expression:
        """One element of a value. The index is broadcast to the value's shape."""
        shape = self._kernel.layouts[name].shape
        aligned = zip(index[len(index) - len(shape) :], shape, strict=True)
        index = tuple(position if size > 1 else Position() for position, size in aligned)
        key = (name, index, self._ranges)
        if key not in self._elements:
            if len(self._elements) > _MOST_ELEMENTS:
                raise Unfusable
            if self._covers(index, shape):
                self._visits[shape, index] = None
            self._elements[key] = self._compute(name, index)
        return self._elements[key]

    def apply(self, formula: str, *operands: Expression) -> Expression:
        return operands[0] if formula == "{0}" else self._node(Apply, formula, operands)

    def counter(self, position: Position) -> Expression:
        return self._node(Counter, position)

    def choose(
        self, position: Position, border: int, below: Callable[[], Expression], above: Callable[[], Expression]
    ) -> Expression:
        lowest, highest = position.span(self._ranges)
        if highest < border or lowest >= border:
            return below() if highest < border else above()
        if len(position.terms) > 1:
            return self._node(Choice, position, border, (below(), above()))
        ((loop, step),) = position.terms
        (begin, end), first_above = self._ranges[loop], -((position.offset - border) // step)
        sides = (self._within(loop, (begin, first_above), below), self._within(loop, (first_above, end), above))
        return self._node(Choice, position, border, sides)

    def reduce(
        self, fold: Hashable, row: Index, shape: tuple[int, ...], terms: Callable[[Index], Sequence[Expression]]
    ) -> Expression:
        """Over the last dimension of a tensor of `shape`. `row` is the index without that dimension."""
        last = len(self._sizes) - 1
        if len({loop for position in row for loop, _ in position.terms}) == len(self._sizes):
            raise _AddRowLoop(shape[-1])
        if self._sizes[last] != shape[-1] or any(position.step(last) for position in row):
            raise Unfusable
        index = (*row, Position(((last, 1),)))
        operands = self._within(last, self._whole[last], lambda: tuple(terms(index)))
        start = address_of(row, [math.prod(shape[dim + 1 :]) for dim in range(len(row))])
        return self._node(Reduction, fold, start, operands)

    def _node(self, kind: type, *fields: Any) -> Expression:
        node: Expression = self._nodes.setdefault((kind, fields), kind(*fields))
        return node

    def _within(self, loop: int, narrowed: tuple[int, int], build: Callable[[], Any]) -> Any:
        before = self._ranges
        self._ranges = (*before[:loop], narrowed, *before[loop + 1 :])
        built = build()
        self._ranges = before
        return built

    def _compute(self, name: str, index: Index) -> Expression:
        kernel, layout = self._kernel, self._kernel.layouts[name]
        if name in kernel.rules:
            return kernel.rules[name](self, index)
        base, offset = kernel.views.get(name, (name, 0))
        address = address_of(index, layout.strides, offset)
        if base in kernel.rules:
            return self.element(base, self._index_at(address, kernel.layouts[base]))
        spans = (
            (position, size, *position.span(self._whole)) for position, size in zip(index, layout.shape, strict=True)
        )
        bounds = tuple((position, size) for position, size, lowest, highest in spans if lowest < 0 or highest >= size)
        return self._node(Load, base, address, bounds)

    def _index_at(self, address: Position, layout: Layout) -> Index:
        """Which element of a dense tensor lies at `address`."""
        index, rest, terms = [Position()] * len(layout.shape), address.span(self._ranges)[0], address.terms
        for dim in _memory_order(layout):
            size, stride = layout.shape[dim], layout.strides[dim]
            if any(step > stride and step % stride for _, step in terms):
                raise Unfusable
            own = tuple((loop, step // stride) for loop, step in terms if step >= stride)
            terms = tuple((loop, step) for loop, step in terms if step < stride)
            lowest, rest = divmod(rest, stride)
            index[dim] = Position(own).shifted(lowest - Position(own).span(self._ranges)[0])
            if index[dim].span(self._ranges)[1] >= size and stride * size < layout.extent:
                loop, step = max(own, key=lambda term: term[1])
                inner = size // step
                can_split = not (size % step or self._sizes[loop] % inner) and 1 < inner < self._sizes[loop]
                raise _SplitLoop(loop, inner) if can_split else Unfusable
        return tuple(index)

    def _covers(self, index: Index, shape: tuple[int, ...]) -> bool:
        """Whether the loops reach each element once. The last loop may be left over."""
        loops = sorted(loop for position in index for loop, _ in position.terms)
        if loops not in (list(range(len(self._sizes))), list(range(len(self._sizes) - 1))):
            return False
        for position, size in zip(index, shape, strict=True):
            reached = 1
            for loop, step in sorted(position.terms, key=lambda term: term[1]):
                reached = reached * self._sizes[loop] if step == reached else 0
            if position.offset or reached != size:
                return False
        return True

    def _index_for(self, layout: Layout, root: Layout, root_index: Index) -> Index:
        """Any index that covers the output is right. One that the root's tree has used shares its work."""

        def candidates() -> Iterator[Index]:
            for shape, index in list(self._visits):
                if layout.shape == shape:
                    yield index
                elif layout.shape in (shape[:-1], (*shape[:-1], 1)):
                    yield (*index[:-1], Position())[: len(layout.shape)]
            if layout.extent == root.extent:
                yield self._index_at(address_of(root_index, root.strides), layout)

        if (index := next((each for each in candidates() if self._covers(each, layout.shape)), None)) is None:
            raise Unfusable
        return index
