"""Decide which parts to cut out of the blocks, so that what unlike blocks have in common is printed once.

A part costs a call, and no kernel is fused across its borders. So a file that is short already stays as it is.
"""

import heapq
from collections.abc import Hashable, Iterator, Mapping, Sequence

from flatten.folding.functions import Functions
from flatten.folding.numbers import name_numbers
from flatten.folding.parts import Block, Cut, outermost
from flatten.folding.repeats import Occurrence, Repeats
from flatten.folding.segments import Segment, cut_segments, pairs_of, repeatable_nodes
from flatten.ir.trace import Trace

# Lengths are in characters other than digits, so that a change of the batch's size moves no cut.
_SHORT, _SHORT_WITH_VARIANTS = 48_000, 72_000
"""Of all functions together."""
_LEAST_GAIN, _GAIN_A_CUT = 400, 60
"""What sharing a run must save: in all, and further for each place at which it is cut out."""
_LINE, _CALL, _DEFINITION = 75, 170, 200
"""Usual lengths, for a guess at a gain."""
_TRIALS_A_ROUND, _MOST_ROUNDS = 5, 40

_Cuts = Mapping[Block, frozenset[Cut]]


def shared_segments(traces: Sequence[Trace]) -> list[list[Segment]]:
    """The segments of each of a file's variants."""
    segments = [cut_segments(trace) for trace in traces]
    if len(traces) == 1 and _length(traces, segments) <= _SHORT:
        return segments
    for trace, its in zip(traces, segments, strict=True):
        name_numbers(trace, its)
    kinds = _kinds(traces, segments)
    if sum(bool(blocks[0].prefix) for blocks in kinds) < 2 and len(traces) == 1:
        return segments
    excess = _length(traces, segments) - (_SHORT if len(traces) == 1 else _SHORT_WITH_VARIANTS)
    cuts = _Search(kinds).run(excess, has_variants=len(traces) > 1)
    replaced: dict[Segment | None, Segment | None] = {}
    for blocks in kinds:
        for block in blocks if cuts[blocks[0]] else ():
            replaced.update(zip(block.pair, block.segments(block.whole, cuts[blocks[0]]), strict=True))
    return [[replaced.get(segment) or segment for segment in its] for its in segments]


def _length(traces: Sequence[Trace], segments: list[list[Segment]]) -> int:
    functions = Functions()
    calls = (functions.call(trace, each) for trace, its in zip(traces, segments, strict=True) for each in its)
    return sum(map(functions.length, {call.function for call in calls}))


def _kinds(traces: Sequence[Trace], segments: list[list[Segment]]) -> list[list[Block]]:
    """The blocks, grouped with those that print alike however they are cut."""
    functions, kinds = Functions(), dict[Hashable, list[Block]]()
    for trace, its in zip(traces, segments, strict=True):
        repeatable = repeatable_nodes(trace)
        for pair in pairs_of(its):
            if not pair[0].backward:
                block = Block(trace, pair, repeatable)
                spans = ((span.module, len(span.forward), len(span.backward)) for span in block.spans)
                names = (functions.call(trace, segment).function for segment in pair if segment)
                kinds.setdefault((*names, *spans), []).append(block)
    return list(kinds.values())


class _Search:
    """Cuts out one repeated run after another: of those that promise most, the one that prints shortest."""

    def __init__(self, kinds: list[list[Block]]) -> None:
        """The first block of a kind stands for all."""
        self._kinds = {blocks[0]: blocks for blocks in kinds}
        self._functions, self._repeats = Functions(), Repeats(list(self._kinds))
        self._cuts: _Cuts = dict.fromkeys(self._kinds, frozenset())
        self._taken: list[list[Occurrence]] = []
        self._queue = sorted((-self._guess(group), number) for number, group in enumerate(self._repeats.groups))

    def run(self, excess: int, has_variants: bool) -> _Cuts:
        """Until the file has lost `excess`. Variants go on after that, so that one edit reaches both, but they leave
        what a block repeats within itself, such as its norms."""
        short = self._length(self._cuts) - excess
        for _ in range(_MOST_ROUNDS):
            length = self._length(self._cuts)
            if length <= short and not has_variants:
                break
            if not (promising := self._most_promising(within_blocks=length > short)):
                break
            gains = {number: length - self._length(self._with(places)) for number, places in promising.items()}
            best = max(gains, key=gains.__getitem__)
            for number in (number for number, gain in gains.items() if gain >= _LEAST_GAIN and number != best):
                heapq.heappush(self._queue, (-gains[number], number))
            if gains[best] >= _LEAST_GAIN:
                self._cuts = self._with(promising[best])
                self._taken.append(promising[best])
        self._undo_what_no_longer_pays()
        return self._cuts

    def _undo_what_no_longer_pays(self) -> None:
        for places in reversed(self._taken):
            cuts = {
                block: its - {each.cut for each in places if each.block is block} for block, its in self._cuts.items()
            }
            if self._length(cuts) - self._length(self._cuts) < _LEAST_GAIN:
                self._cuts = cuts

    def _most_promising(self, within_blocks: bool) -> dict[int, list[Occurrence]]:
        """They leave the queue. Its guesses are from earlier rounds, and fall as cuts are made."""
        found: dict[int, list[Occurrence]] = {}
        while self._queue and -self._queue[0][0] >= _LEAST_GAIN and len(found) < _TRIALS_A_ROUND:
            earlier, number = heapq.heappop(self._queue)
            group = self._repeats.groups[number]
            if not within_blocks and len({each.block for each in group}) < len(group):
                continue
            if (guess := self._guess(group)) < -earlier:
                heapq.heappush(self._queue, (-guess, number))
            else:
                found[number] = self._possible(group)
        return found

    def _possible(self, group: list[Occurrence]) -> list[Occurrence]:
        """Those that cross no cut, and do not overlap each other."""
        places: list[Occurrence] = []
        for each in group:
            block, cut, _ = each
            is_free = not (places and places[-1].block is block and places[-1].cut.overlaps(cut))
            if is_free and all(cut.holds(old) or old.holds(cut) for old in self._cuts[block] if cut.overlaps(old)):
                places.append(each)
        return places

    def _guess(self, group: list[Occurrence]) -> int:
        copies: dict[Hashable, int] = {}
        shared: dict[Hashable, int] = {}
        for block, cut, kind_of_backward in self._possible(group):
            cuts = self._cuts[block]
            around = min(
                (old for old in cuts if old.holds(cut)), key=lambda old: old.stop - old.start, default=block.whole
            )
            inner = outermost([old for old in cuts if cut.holds(old)])
            for caller in filter(None, block.segments(around, cuts)):
                lines = self._repeats.lines(block, cut, caller.backward)
                lines -= sum(self._repeats.lines(block, old, caller.backward) for old in inner)
                length = lines * _LINE + len(inner) * _CALL
                copies[self._functions.call(block.trace, caller).function, cut.start - around.start] = length - _CALL
                shared[kind_of_backward if caller.backward else None] = length + _DEFINITION
        return sum(copies.values()) - sum(shared.values())

    def _with(self, places: list[Occurrence]) -> _Cuts:
        cuts = dict(self._cuts)
        for block, cut, _ in places:
            # A rewrite takes the sizes of a function's arguments as fixed.
            arguments = (value for part in block.segments(cut, cuts[block]) if part for value in part.arguments)
            if not any(block.trace.values[value].is_dynamic for value in arguments):
                cuts[block] |= {cut}
        return cuts if self._has_distinct_keys(cuts) else self._cuts

    def _has_distinct_keys(self, cuts: _Cuts) -> bool:
        """In `saved`. They are not if a module is called twice, or runs the same ops twice."""
        keys = [
            (id(block.trace), block.prefix + first.module_of(cut), part.label)
            for first, blocks in self._kinds.items()
            for cut in cuts[first]
            if (part := first.segments(cut, cuts[first])[0]).saves
            for block in blocks
        ]
        return len(set(keys)) == len(keys)

    def _length(self, cuts: _Cuts) -> int:
        names = {
            self._functions.call(block.trace, each).function for block in cuts for each in _all(block, cuts[block])
        }
        return sum(map(self._functions.length, names)) + _GAIN_A_CUT * sum(map(len, cuts.values()))


def _all(block: Block, cuts: frozenset[Cut]) -> Iterator[Segment]:
    for cut in (block.whole, *sorted(cuts)):
        yield from filter(None, block.segments(cut, cuts))
