"""Find the runs of spans that occur more than once in a file's blocks."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from flatten.folding.parts import Block, Cut, common_prefix
from flatten.ir.trace import Node

_MOST_SPANS = 250  # the search takes the square of this, so a block that unrolls a long loop stays whole


class Occurrence(NamedTuple):
    """One place of a repeated run."""

    block: Block
    cut: Cut
    backward: int
    """The same number for those whose backward ops are alike too."""


class Repeats:
    """`groups` holds the places of each run whose forward ops are alike. Only printing shows if they print alike."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._lines: dict[tuple[Block, bool], list[int]] = {}
        """For a block's forward or backward: how many lines the spans before each one have."""
        groups: dict[Hashable, list[Occurrence]] = {}
        for block in blocks:
            for key, occurrence in self._runs(block) if len(block.spans) <= _MOST_SPANS else ():
                groups.setdefault(key, []).append(occurrence)
        self.groups = [group for group in groups.values() if len(group) > 1]

    def lines(self, block: Block, cut: Cut, backward: bool) -> int:
        before = self._lines[block, backward]
        return before[cut.stop] - before[cut.start]

    def _runs(self, block: Block) -> Iterator[tuple[Hashable, Occurrence]]:
        modules = [span.module for span in block.spans]
        forwards, backwards = self._spell(block, backward=False), self._spell(block, backward=True)
        moves = ["", *map(_move, modules, modules[1:])]
        for start, first in enumerate(modules):
            module, forward, backward = first, -1, -1
            for last in range(start, len(modules)):
                module = module if modules[last].startswith(module) else common_prefix([module, modules[last]])
                forward = self._number((forward, forwards[last], moves[last] if last > start else ""))
                backward = self._number((backward, backwards[last]))
                if (cut := Cut(start, last + 1)) != block.whole:
                    yield (forward, first.removeprefix(module)), Occurrence(block, cut, backward)

    def _spell(self, block: Block, backward: bool) -> list[int]:
        """A number for each span, which is the same for spans that are alike."""
        spans = [block.with_repeats(span.backward if backward else span.forward) for span in block.spans]
        self._lines[block, backward] = [0, *accumulate(map(len, spans))]

        def spelt(node: Node, module: str) -> Hashable:
            layouts = (block.trace.values[each].layout for each in (*node.inputs, *node.outputs) if each is not None)
            return node.key.removeprefix(block.prefix + module), node.template, *node.literals, *layouts

        return [
            self._number(tuple(spelt(node, span.module) for node in nodes))
            for span, nodes in zip(block.spans, spans, strict=True)
        ]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _move(before: str, after: str) -> str:
    """The way from one module to another, which does not name the module that holds both."""
    both = common_prefix([before, after])
    return f"{before.removeprefix(both).count('.')} up, {after.removeprefix(both)}"
