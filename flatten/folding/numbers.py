"""Name the floats in which like blocks differ, such as a rate of stochastic depth, so that `step` passes them in.

Integers stay as they are. They give shapes, and a rewrite can fuse only what has one layout in all calls.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import NamedTuple

from flatten.folding.segments import Segment
from flatten.ir.names import Names
from flatten.ir.trace import Node, Trace


class _Place(NamedTuple):
    """Where a literal stands in a block."""

    backward: bool
    module: str
    template: str
    position: int
    repeat: int
    """How many places of the block before it are the same in all else."""


def name_numbers(trace: Trace, segments: list[Segment]) -> None:
    """It changes the segments, and leaves the trace's nodes as they are."""
    blocks = [segment for segment in segments if segment.prefix]
    seen: dict[tuple[Hashable, _Place], str] = {}
    hints: dict[_Place, str] = {}
    texts: dict[_Place, dict[Segment, str]] = {}
    for segment in blocks:
        outline = hash(_outline(trace, segment))
        for place, node in _floats(segment):
            text = texts.setdefault(place, {})[segment] = node.literals[place.position]
            if seen.setdefault((outline, place), text) != text:
                hints[place] = "_".join([*node.module.split(".")[-2:-1], node.literal_hints[place.position]])

    namer, names, by_texts = Names(trace.sizes), dict[_Place, str](), dict[Hashable, str]()
    for place in filter(hints.__contains__, texts):
        key = frozenset((segment.region, text) for segment, text in texts[place].items())
        names[place] = by_texts[key] = by_texts.get(key) or namer.new(hints[place])
    for segment in blocks if names else ():
        segment.body = [node.model_copy(update={"literals": list(node.literals)}) for node in segment.nodes]
        for place, node in _floats(segment):
            node.literals[place.position] = names.get(place, node.literals[place.position])
    for segment in blocks:
        segment.numbers = {
            name: text
            for place, name in names.items()
            for each, text in texts[place].items()
            if each.region == segment.region
        }


def _floats(segment: Segment) -> Iterator[tuple[_Place, Node]]:
    counts: Counter[Hashable] = Counter()
    for node in segment.nodes:
        for position, literal in enumerate(node.literals):
            if _is_float(literal):
                key = (segment.backward, node.module, node.template, position)
                yield _Place(*key, counts[key]), node
                counts[key] += 1


def _outline(trace: Trace, segment: Segment) -> Hashable:
    """Its ops and layouts, without the floats."""
    return tuple(
        (
            node.template,
            *(literal for literal in node.literals if not _is_float(literal)),
            *(trace.values[value].layout for value in node.outputs if value is not None),
        )
        for node in segment.nodes
    )


def _is_float(literal: str) -> bool:
    with suppress(ValueError):
        return repr(float(literal)) == literal
    return False
