"""Split a line of Python or C++ into tokens, so that lines can be compared apart from their numbers."""

import re
import struct
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

_TERM = r"(?:\d+|[A-Z]\d?)"
_TOKEN = re.compile(
    # A named size, such as `B * T`, where it is a whole item of a list.
    rf"(?P<size>(?:(?<=[\[(])|(?<=, ))(?=[\d *+/-]*[A-Z]){_TERM}(?: (?:[*+-]|//) {_TERM})*(?=[,\])]))"
    r"|(?P<word>[A-Za-z_]\w*|0[xXbB]\w+)"
    r"|(?P<number>\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)(?P<suffix>[fFlLuU]*)"
    r"|(?P<sign>(?<= )[<>]=?(?= )|\S)"
)


class Token(NamedTuple):
    """A word, a sign, a number or a named size, and its place in its line."""

    kind: str
    text: str
    """Of a number, without a suffix such as `f` or `L`."""
    start: int
    stop: int

    @property
    def is_quantity(self) -> bool:
        return self.kind in ("number", "size")

    @property
    def value(self) -> str:
        """One spelling for equal numbers: `64.0` is `64`, and fractions are compared as float32."""
        if self.kind != "number" or self.text.isdigit() or not (number := float(self.text)) < 1e38:
            return self.text
        return str(int(number)) if number.is_integer() else repr(struct.unpack("f", struct.pack("f", number))[0])


@lru_cache(maxsize=2**14)
def tokens_of(line: str) -> tuple[Token, ...]:
    kinds = (
        (next(kind for kind in ("size", "word", "number", "sign") if found[kind]), found)
        for found in _TOKEN.finditer(line)
    )
    return tuple(Token(kind, found[kind], *found.span(kind)) for kind, found in kinds)


def outline(line: str) -> str:
    """The line without its numbers."""
    return " ".join("#" if token.is_quantity else token.text for token in tokens_of(line))


def alike_lines(old: list[str], new: list[str]) -> Iterator[tuple[int, int]]:
    """The places of the lines that correspond, and differ at most in their numbers and their spaces."""
    matcher = SequenceMatcher(None, list(map(outline, old)), list(map(outline, new)), autojunk=False)
    for first, second, count in matcher.get_matching_blocks():
        yield from ((first + n, second + n) for n in range(count))
