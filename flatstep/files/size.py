"""A number that follows from named sizes, such as `B * (T - 1)`."""

import math
from collections.abc import Mapping
from typing import Any, Self

Point = dict[str, int]
"""A value for each named size."""

_Terms = dict[tuple[str, ...], int]
"""The coefficient of each product of names."""


class Inexact(ArithmeticError):
    """The quotient is no polynomial."""


class Size(int):
    """A polynomial in the named sizes. Code that was written for numbers can work on it, and prints it as a formula.

    Equality and divisibility are those of polynomials, so they hold at every size. For `<`, and wherever a plain
    number is needed, it has its value at one example. A result that is constant is a plain `int`.
    """

    terms: _Terms

    def __new__(cls, example: int, terms: _Terms) -> Self:
        size = super().__new__(cls, example)
        size.terms, size._examples = terms, {}
        return size

    @classmethod
    def named(cls, name: str, example: int) -> "Size":
        size = cls(example, {(name,): 1})
        size._examples = {name: example}
        return size

    _examples: Point

    def at(self, point: Mapping[str, int]) -> int:
        return _value(self.terms, point)

    def __add__(self, other: Any) -> Any:
        return self._result(_sum(self.terms, _terms_of(other)), other) if isinstance(other, int) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        return self._result(_product(self.terms, _terms_of(other)), other) if isinstance(other, int) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mod__(self, other: Any) -> Any:
        """It is 0 only if the division is exact at every size."""
        return self._divide(self, other)[1]

    def __rmod__(self, other: Any) -> Any:
        return self._divide(other, self)[1]

    def __divmod__(self, other: Any) -> Any:
        return self._divide(self, other, is_strict=True)

    def __rdivmod__(self, other: Any) -> Any:
        return self._divide(other, self, is_strict=True)

    def __floordiv__(self, other: Any) -> Any:
        return divmod(self, other)[0]

    def __rfloordiv__(self, other: Any) -> Any:
        return divmod(other, self)[0]

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        """In Python and in C alike."""
        return _text(self.terms)

    def __str__(self) -> str:
        """The same, fit to be a factor."""
        is_product = len(self.terms) == 1 or _common_factor(self.terms) != ((), 1)
        return repr(self) if is_product and not repr(self).startswith("-") else f"({self!r})"

    def __format__(self, _spec: str) -> str:
        return str(self)

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    def _result(self, terms: _Terms, *operands: int) -> int:
        if not any(terms):
            return terms.get((), 0)
        examples = {k: v for each in (self, *operands) if isinstance(each, Size) for k, v in each._examples.items()}
        size = Size(_value(terms, examples), terms)
        size._examples = examples
        return size

    def _divide(self, dividend: int, divisor: int, is_strict: bool = False) -> tuple[int, int]:
        left, by = _terms_of(dividend), _terms_of(divisor)
        lead, quotient, rest = max(by, key=_degree), dict[tuple[str, ...], int](), dict[tuple[str, ...], int]()
        while left:
            names = max(left, key=_degree)
            if (others := _without(names, lead)) is not None and (not names or left[names] % by[lead] == 0):
                quotient[others] = left[names] // by[lead]
                left = _sum(left, _product({others: -quotient[others]}, by))
            if names in left:
                rest[names] = left.pop(names)
        found = [self._result(_sum(each, {}), dividend, divisor) for each in (quotient, rest)]
        if is_strict and not 0 <= found[1] < divisor:
            raise Inexact(f"{dividend!r} // {divisor}")
        return found[0], found[1]


def value_at(number: int, point: Mapping[str, int]) -> int:
    return number.at(point) if isinstance(number, Size) else number


def _terms_of(number: int) -> _Terms:
    return dict(number.terms) if isinstance(number, Size) else _sum({(): int(number)}, {})


def _value(terms: _Terms, point: Mapping[str, int]) -> int:
    return sum(factor * math.prod(point[name] for name in names) for names, factor in terms.items())


def _sum(first: _Terms, second: _Terms) -> _Terms:
    totals = {names: first.get(names, 0) + second.get(names, 0) for names in first | second}
    return {names: factor for names, factor in totals.items() if factor}


def _product(first: _Terms, second: _Terms) -> _Terms:
    total: _Terms = {}
    for names, factor in first.items():
        total = _sum(total, {tuple(sorted(names + more)): factor * other for more, other in second.items()})
    return total


def _degree(names: tuple[str, ...]) -> tuple[int, tuple[str, ...]]:
    return len(names), names


def _without(names: tuple[str, ...], factor: tuple[str, ...]) -> tuple[str, ...] | None:
    """None if `factor` does not divide the product."""
    rest = list(names)
    for name in factor:
        if name not in rest:
            return None
        rest.remove(name)
    return tuple(rest)


def _common_factor(terms: _Terms) -> tuple[tuple[str, ...], int]:
    common: tuple[str, ...] = ()
    for name in next(iter(terms)):
        if all(_without(names, (*common, name)) is not None for names in terms):
            common += (name,)
    return common, math.gcd(*terms.values())


def _text(terms: _Terms) -> str:
    def product(factor: int, *names: str) -> str:
        return " * ".join([str(factor), *names] if factor != 1 or not names else names)

    common, factor = _common_factor(terms)
    if len(terms) > 1 and (common, factor) != ((), 1):
        rest = {_without(names, common) or (): each // factor for names, each in terms.items()}
        return product(factor, *common, f"({_text(rest)})")
    ordered = sorted(terms.items(), key=lambda term: (term[1] < 0, -len(term[0]), term[0]))
    text = " ".join(f"{'-' if each < 0 else '+'} {product(abs(each), *names)}" for names, each in ordered)
    return text[2:] if text[0] == "+" else f"-{text[2:]}"
