"""Give an old patch today's numbers, by what became of each number between the old baseline and the new.

One number may stand for several things, as 64 for both a length and a width. Its neighbours and its name decide where
they can. What is left is a guess, so there are several `READINGS`, and the gate says which is right.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from agent.carrying.tokens import Token, alike_lines, tokens_of
from flatten.store.manifest import Manifest


class Reading(NamedTuple):
    """What to do with a number that neither its neighbours nor its name explain."""

    least: float
    """From this size on, it changes if it has changed everywhere in the baseline."""
    by_role: bool = False
    """Whether it is taken for a stride in `4096 * i`, and elsewhere for the count of a tensor's elements."""
    is_bold: bool = False
    """Whether it also changes if it has changed only in places. Buffers then get no spare room."""
    is_literal: bool = False
    """Whether no number changes at all."""


_LARGE = 16  # a smaller number is as likely to be a tile's size or an index
READINGS = (Reading(3, by_role=True), Reading(_LARGE), Reading(math.inf), Reading(3, is_bold=True))
LITERAL = Reading(math.inf, is_literal=True)

_NEIGHBOURS = 8
_CONVINCING = 1.5  # as a neighbouring number and the end of the list
_CERTAIN = 3  # enough to overrule a name
_BRACKETS = dict.fromkeys("([{<", "(") | dict.fromkeys(")]}>", ")")
_SHAPE = re.compile(r"\b(?:b?f|i|u)(\d+)\[([\d, ]+)\]")
_NAMED = re.compile(r"(\w+)(?: = | < | in (?:reversed\()?range\(|, 0, | )$")
_BATCH = re.compile(r"(?i)n?b|bsz?|\w*batch\w*")
_LENGTH = re.compile(r"[TSL]|(?i:t|pos|\w*(seq|len|ctx)\w*)")
_DEPTH = re.compile(r"(?i)n?l|depth|\w*layers?")

# C++ that sets memory aside: the extents of an array, the kit's scratch, and a pointer far into a buffer.
_ARRAYS = re.compile(
    r"\s*(?:(?:alignas\(\d+\)|static|typedef|__shared__) )*(?:float|double|int|long|char|\w+_t) \w+\[[^=;]*"
)
_EXTENT = re.compile(r"\[(\d+)[\] ]")
_OFFSET = re.compile(r"(?:\bScratch \w+\(|\bscratch\.at\()(\d+)\)|\* ?\w+ = \w+(?:\[\d+\])? \+ (\d{4,});")
_LEAST_BUFFER = 128


class _Place(NamedTuple):
    """The tokens before a number and after it, the nearest first."""

    before: tuple[str, ...]
    after: tuple[str, ...]

    @classmethod
    def of(cls, tokens: tuple[Token, ...], at: int) -> "_Place":
        sides = tokens[max(at - 2 * _NEIGHBOURS, 0) : at][::-1], tokens[at + 1 : at + 1 + 2 * _NEIGHBOURS]
        return cls(*(tuple(_spelt(token) for token in side) for side in sides))

    def likeness(self, seen: "_Place") -> float:
        score = 0.0
        for ours, theirs in zip(self, seen, strict=True):
            for distance, (our, their) in enumerate(zip(ours, theirs, strict=False)):
                if our != their:
                    break
                if our[0].isalnum():
                    score += 0.5 if our in ("0", "1") else 1
                elif our != "," and not distance:
                    score += 0.5
        # The first item of a shape says little about a number in the middle of a list.
        return score - 1 if seen.before[:1] == ("(",) and self.before[:1] == (",",) else score


def _spelt(token: Token) -> str:
    return _BRACKETS.get(token.text, token.value)


class Renumbering:
    """What became of each number, and where."""

    def __init__(self, old_baseline: str, new_baseline: str, manifests: tuple[Manifest, Manifest]) -> None:
        self._seen: dict[str, Counter[tuple[_Place, str]]] = defaultdict(Counter)
        self._became: dict[str, Counter[str]] = defaultdict(Counter)
        self._literals: set[str] = set()
        """The numbers that the baseline spells out as more than strides."""
        self._extents: set[str] = set()
        """Those in the shape of a tensor."""
        self._strides: dict[str, Counter[str]] = defaultdict(Counter)
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._bytes: dict[str, Counter[str]] = defaultdict(Counter)
        self._dimensions = list(_changed_dimensions(*manifests))
        self._growth = Fraction(1)
        self.keeps_shapes = True
        for old, new in _line_pairs(old_baseline, new_baseline):
            self._learn_shapes(old, new)
            for token, place, value in _number_pairs(old, new):
                self._seen[token.value][place, value] += 1
                self._became[token.value][value] += 1
                if re.search(r"strides \[[\d, ]*$", old[: token.start]):
                    self._strides[token.value][value] += 1
                else:
                    self._literals.add(token.value)
        self._changing = {value for value, became in self._became.items() if set(became) != {value}}

    def learn_places(self, old: str, new: str) -> None:
        """From two later files. Those may be unlike, so a line counts only if the baselines bear out its numbers."""
        for old_line, new_line in _line_pairs(old, new):
            found = list(_number_pairs(old_line, new_line))
            if all(value in self._became.get(token.value, [token.value]) for token, _, value in found):
                for token, place, value in found:
                    self._seen[token.value][place, value] += 1

    def apply(self, source: str, reading: Reading) -> str:
        return source if reading.is_literal else "\n".join(self._line(line, reading) for line in source.split("\n"))

    @property
    def readings(self) -> tuple[Reading, ...]:
        """The likeliest first."""
        return (READINGS[0], LITERAL, *READINGS[1:]) if self.keeps_shapes else READINGS

    def _learn_shapes(self, old: str, new: str) -> None:
        """A kernel loops over a tensor's elements, a number that the baseline need not spell out."""
        shapes = _SHAPE.findall(old), _SHAPE.findall(new)
        self.keeps_shapes &= shapes[0] == shapes[1]
        for (bits, before), (_, after) in zip(*shapes, strict=True) if len(shapes[0]) == len(shapes[1]) else ():
            was, now = (math.prod(map(int, re.findall(r"\d+", shape))) for shape in (before, after))
            self._extents.update(before.split(", "))
            self._became[str(was)][str(now)] += 1
            self._counts[str(was)][str(now)] += 1
            self._bytes[str(was * int(bits) // 8)][str(now * int(bits) // 8)] += 1
            self._growth = max(self._growth, Fraction(now, was or 1))

    def _line(self, line: str, reading: Reading) -> str:
        tokens = tokens_of(line)
        rooms = set() if reading.is_bold else _room_starts(line)
        for at, token in reversed(list(enumerate(tokens))):
            if token.kind != "number":
                continue
            head, tail = line[: token.start], line[token.stop :]
            if token.start in rooms:
                line = f"{head}{self._room(int(token.text))}{tail}"
            elif head.endswith(" & ") and (period := self._period(token)):
                line = f"{head[:-2]}% {period}{tail}" if period & (period - 1) else f"{head}{period - 1}{tail}"
            elif (value := self._new_value(tokens, at, head, reading)) != token.value:
                line = head + _written(value, token, head, tail) + tail
        return line

    def _new_value(self, tokens: tuple[Token, ...], at: int, head: str, reading: Reading) -> str:
        value = tokens[at].value
        score, likeliest = self._by_neighbours(value, _Place.of(tokens, at)) if value in self._changing else (0, value)
        if score < _CERTAIN and (named := _NAMED.search(head)):
            for names, was, now in self._dimensions:
                if str(was) == value and names.fullmatch(named[1]):
                    return str(now)
        became = self._became.get(value) or self._bytes.get(value) or Counter([value])
        changed = [each for each, _ in became.most_common() if each != value]
        if not changed:
            return value
        if score >= _CONVINCING:
            return likeliest
        size = int(value) if value.isdigit() else math.inf
        is_only_a_stride = value in self._strides and value not in self._literals and value not in self._counts
        is_telling = size >= _LARGE or value in self._extents or reading.is_bold
        if len(became) == 1 and size >= reading.least and is_telling and not is_only_a_stride:
            return changed[0]
        if reading.by_role and size >= _LARGE and value not in self._literals:
            return self._by_role(tokens, at)
        return changed[0] if reading.is_bold and size >= _LARGE else value

    def _by_role(self, tokens: tuple[Token, ...], at: int) -> str:
        value = tokens[at].value
        factors = tokens[at + 1 : at + 3], tokens[max(at - 2, 0) : at][::-1]
        is_stride = any(len(pair) == 2 and pair[0].text == "*" and _is_variable(pair[1]) for pair in factors)
        votes = (self._strides if is_stride else self._counts).get(value) or Counter([value])
        return votes.most_common(1)[0][0]

    def _by_neighbours(self, value: str, place: _Place) -> tuple[float, str]:
        """What it became in the place that is most like this one, and how alike the two are."""
        votes = Counter[tuple[float, str]]()
        for (seen, new), count in self._seen[value].items():
            votes[place.likeness(seen), new] += count
        return max(votes, key=lambda vote: (vote[0], votes[vote]), default=(0, value))

    def _room(self, size: int) -> int:
        """Every buffer grows as the tensor that grew most, and none shrinks. So none overflows or meets another."""
        return size if self._growth == 1 else 16 * math.ceil(size * self._growth / 16)

    def _period(self, mask: Token) -> int | None:
        """For `i & 63`, what became of 64."""
        if not mask.text.isdigit() or (period := int(mask.text) + 1) < _LARGE or period & (period - 1):
            return None
        return next((now for _, was, now in self._dimensions if was == period), None)


def _is_variable(token: Token) -> bool:
    return token.text == "(" or (token.kind == "word" and token.text != "sizeof")


def _line_pairs(old: str, new: str) -> Iterable[tuple[str, str]]:
    before, after = old.split("\n"), new.split("\n")
    return ((before[i], after[j]) for i, j in alike_lines(before, after))


def _number_pairs(old: str, new: str) -> Iterator[tuple[Token, _Place, str]]:
    tokens = tokens_of(old)
    for at, (token, other) in enumerate(zip(tokens, tokens_of(new), strict=False)):
        if token.kind == "number":
            yield token, _Place.of(tokens, at), other.value


def _changed_dimensions(old: Manifest, new: Manifest) -> Iterator[tuple[re.Pattern[str], int, int]]:
    """The names that code gives to a dimension, with its old size and its new."""
    shapes = [(layout.shape, new.batch[key].shape) for key, layout in old.batch.items() if key in new.batch]
    before, after = max(shapes, key=lambda pair: len(pair[0]), default=((), ()))
    sizes = [*zip((_BATCH, _LENGTH), before, after, strict=False), (_DEPTH, len(old.blocks), len(new.blocks))]
    return (
        (names, was, now) for names, was, now in sizes if was != now and isinstance(was, int) and isinstance(now, int)
    )


def _room_starts(line: str) -> set[int]:
    starts = {found.start(found.lastindex or 0) for found in _OFFSET.finditer(line)}
    if arrays := _ARRAYS.match(line):
        starts |= {found.start(1) for found in _EXTENT.finditer(arrays[0]) if int(found[1]) >= _LEAST_BUFFER}
    return starts


def _written(value: str, old: Token, head: str, tail: str) -> str:
    """`value` in a form that can stand where `old` stood."""
    if value.isdigit():
        return value if old.text.isdigit() else f"{value}.0"
    is_item = head.rstrip().endswith(("[", "(", ",")) and tail.startswith(("]", ")", ","))
    return value if is_item or " " not in value else f"({value})"
