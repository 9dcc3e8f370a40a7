"""Cut parts out of a block. A part is a run of spans, with a forward and a backward function that the block calls."""

import bisect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from flatten.folding.segments import Segment, connect, own, with_repeats
from flatten.ir.trace import Node, Trace

Pair = tuple[Segment, Segment | None]
"""A forward and its backward."""


class Cut(NamedTuple):
    """The spans of a part, as a slice has them."""

    start: int
    stop: int

    def holds(self, other: "Cut") -> bool:
        return self.start <= other.start and other.stop <= self.stop and self != other

    def overlaps(self, other: "Cut") -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass
class Span:
    """The nodes that stay together in any part."""

    module: str
    """The innermost one that ran them and holds their weights, as a prefix within the block."""
    forward: list[Node] = field(default_factory=list)
    backward: list[Node] = field(default_factory=list)


class Block:
    """The forward and backward of one block, or of what lies between two, divided into spans."""

    def __init__(self, trace: Trace, pair: Pair, repeatable: Mapping[int, Node]) -> None:
        self.trace, self.pair, self.repeatable = trace, pair, repeatable
        forward, backward = pair
        self.prefix = forward.prefix or ""
        self.spans = _spans(own(forward.nodes, repeatable), own(backward.nodes if backward else [], repeatable))
        self.whole = Cut(0, len(self.spans))
        self._readers: dict[int, set[int]] = {value: {-1} for each in pair if each for value in each.results}
        """The spans that read each value. -1 is whatever follows the block."""
        for number, span in enumerate(self.spans):
            for node in self.with_repeats([*span.forward, *span.backward]):
                if node.kind in ("weight", "grad") and node.key.startswith(self.prefix):
                    span.module = common_prefix([span.module, node.key.removeprefix(self.prefix)])
                for value in node.inputs:
                    self._readers.setdefault(value, set()).add(number)
        self._activations = _activations(forward, backward)
        self._pairs: dict[tuple[Cut, frozenset[Cut]], Pair] = {}

    def with_repeats(self, nodes: list[Node]) -> list[Node]:
        return [each for each in with_repeats(nodes, self.repeatable) if isinstance(each, Node)]

    def segments(self, cut: Cut, cuts: Collection[Cut]) -> Pair:
        """Of the spans in `cut`. They call a part for each of the `cuts` inside it, of which no two may cross."""
        inside = frozenset(filter(cut.holds, cuts))
        if (cut, inside) not in self._pairs:
            self._pairs[cut, inside] = self._segments(cut, inside)
        return self._pairs[cut, inside]

    def _segments(self, cut: Cut, inside: frozenset[Cut]) -> Pair:
        parts = {each.start: each for each in outermost(inside)}
        forwards: list[Node | Segment] = []
        backwards: list[Node | Segment] = []
        number = cut.start
        while number < cut.stop:
            if number in parts:
                forward, backward = self.segments(parts[number], inside)
                forwards.append(forward)
                backwards[:0] = [backward] if backward else []
                number = parts[number].stop
            else:
                forwards += self.spans[number].forward
                backwards[:0] = self.spans[number].backward
                number += 1
        blank = replace(self.pair[0], saves=[])
        if cut != self.whole:
            module = self.module_of(cut)
            blank = replace(blank, prefix=self.prefix + module, name=self._name(cut), label=self._label(cut))
            blank.activations = self._activations
        forward = replace(blank, body=with_repeats(forwards, self.repeatable))
        backward = replace(blank, body=with_repeats(backwards, self.repeatable), backward=True) if backwards else None
        connect(forward, backward)
        for segment in filter(None, (forward, backward)):
            segment.results = [value for value in segment.defined if self._is_read_outside(value, cut)]
        return forward, backward

    def _is_read_outside(self, value: int, cut: Cut) -> bool:
        readers = () if value in self.repeatable else self._readers.get(value, ())
        return not all(cut.start <= number < cut.stop for number in readers)

    def module_of(self, cut: Cut) -> str:
        return common_prefix(span.module for span in self.spans[cut.start : cut.stop])

    def _name(self, cut: Cut) -> str:
        """The name of the module's class if the part is all of a module."""
        module, neighbours = self.module_of(cut), [*self.spans[: cut.start][-1:], *self.spans[cut.stop :][:1]]
        is_all = not any(span.module.startswith(module) for span in neighbours)
        is_all &= not any(block.startswith(self.prefix + module) for block in filter(None, self.trace.regions))
        return (is_all and self.trace.classes.get(self.prefix + module)) or self._label(cut)

    def _label(self, cut: Cut) -> str:
        """Such as `q_proj_to_softmax`: the first and the last of its inner modules and of its ops that are no views."""
        module, words = self.module_of(cut), list[str]()
        for span in self.spans[cut.start : cut.stop]:
            ops = [node.op.strip("_") for node in span.forward if node.kind == "op" and node.op != "_unsafe_view"]
            words += filter(None, ops) if span.module == module else [_last_name(span.module.removeprefix(module))]
        return "_to_".join(dict.fromkeys([*words[:1], *words[-1:]])) or "views"


def outermost(cuts: Collection[Cut]) -> list[Cut]:
    return [cut for cut in cuts if not any(other.holds(cut) for other in cuts)]


def common_prefix(names: Iterable[str]) -> str:
    """`a.` for `a.b.` and `a.bias`."""
    prefix, *others = dict.fromkeys(name[: name.rfind(".") + 1] for name in names)
    while not all(other.startswith(prefix) for other in others):
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return prefix


def _last_name(prefix: str) -> str:
    """`mlp` for `block.mlp.`, and `layer_2` for `block.layer.2.`."""
    names = prefix.split(".")[:-1]
    return "_".join(["layer", *names][-2:]) if names[-1].isdigit() else names[-1]


def _activations(forward: Segment, backward: Segment | None) -> set[int]:
    found = {*forward.arguments, *forward.defined}
    for node in backward.nodes if backward else ():
        if found.issuperset(node.inputs):
            found.update(output for output in node.outputs if output is not None)
    return found


def _spans(forward: list[Node], backward: list[Node]) -> list[Span]:
    """A node that comes out of its turn joins the span that is running, so that no op is reordered."""
    spans: list[Span] = []
    numbers: list[int] = []
    for node in forward:
        if not numbers or node.span > numbers[-1]:
            numbers.append(node.span)
            spans.append(Span(node.module))
        spans[-1].forward.append(node)
    running = len(spans) - 1
    for node in backward:
        running = min(running, max(bisect.bisect_right(numbers, node.span) - 1, 0))
        spans[running].backward.append(node)
    return spans
