"""Bound the values of rows that are not computed, from the largest weight alone.

In eager such a row meets a gradient of 0, or an attention weight of 0. That changes nothing only if the row is finite.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from agent.compiler.rows.graph import RESHAPES, Node, Value
from flatstep.files.size import value_at

FINITE = 2.0**120
"""It leaves room for rounding."""
MOST_SCORE = 2.0**100
"""The lowest float, which a mask adds, absorbs it."""

_NO_LARGER = ("neg", "relu", "silu", "abs", "_to_copy")
_UP_TO_ONE = ("tanh", "sigmoid", "erf", "cos", "sin")
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "pow", "rsqrt")
POINTWISE = (*_NO_LARGER, *_UP_TO_ONE, *_ARITHMETIC, "gelu", "where", "masked_fill")
_REARRANGING = (*RESHAPES, "t", "transpose", "permute", "expand", "clone", "slice", "select", "unbind", "split")
_REARRANGING += ("split_with_sizes", "index")
_BOUNDED_BY_FORM = (*_REARRANGING, "mul", "div", "cos", "sin", "bernoulli", "native_layer_norm")
_MOST_LENGTH = 2.0**60  # of a row whose squares are added up
_MOST_IN_GELU = 2.0**40  # it may be cubed


class Unbounded(Exception):
    """A value might not be finite."""


class Bound(NamedTuple):
    """Of all elements of a value."""

    most: float
    """In magnitude."""
    least: float | None = None
    """Given where none is negative."""


class Bounds:
    """Holds if none of the `inputs` is above `limit`. Its methods raise `Unbounded`."""

    def __init__(
        self, made_up: Collection[Value], averages: Collection[Node], limit: float, highest: Mapping[str, int]
    ) -> None:
        """Ask for the values that may have `made_up` rows in the order in which they are made.

        `averages` are the products whose first factor is a softmax, or that times other values.
        """
        self._averages = averages
        self._made_up, self._limit, self._highest = made_up, limit, highest
        self._known: dict[Value, Bound] = {}
        self.inputs: dict[Value, None] = {}
        """The weights and the other exact values, which a step must look at."""

    def require(self, value: Any, most: float) -> float:
        if not (found := self._of(value).most) <= most:
            raise Unbounded(f"`{value.name}` in {value.node.function.node.name} may be too large")
        return found

    def require_harmless(self, value: Value) -> None:
        """Squares may overflow on their way into the root of a norm, which is then 0."""
        is_squares = self._of(value).least is not None and value.users
        if not (is_squares and all(user.name in ("mean", "add", "rsqrt") for user in value.users)):
            self.require(value, FINITE)

    def _of(self, value: Any) -> Bound:
        if not isinstance(value, Value):
            number = self._number(value)
            return Bound(abs(number), number if number >= 0 else None)
        if value not in self._known:
            node = value.node
            is_computed = any(map(self._made_up.__contains__, node.operands))
            is_float = all(x.layout and x.layout.dtype == "float32" for x in (value, *node.operands[:1]))
            found = None
            if is_computed or (node.name in _BOUNDED_BY_FORM and is_float and not node.after):
                found = self._computed(node, node.results.index(value)) if node.given else None
            if is_computed and not (found and value.layout and value.layout.dtype == "float32"):
                raise Unbounded(f"`{node.statement.code}` in {node.function.node.name} has no known bound")
            if not found:
                self.inputs[value] = None
            self._known[value] = found or Bound(self._limit)
        return self._known[value]

    def _number(self, number: Any) -> float:
        if isinstance(number, int):
            return float(value_at(number, self._highest))
        return number if isinstance(number, float) else 0.0 if number is None else math.inf

    def _computed(self, node: Node, place: int) -> Bound | None:
        given, x = node.given, node.source

        def most(*names: str) -> float:
            return math.prod(self._of(given[name]).most for name in names)

        match node.name:
            case name if name in _REARRANGING or name in _NO_LARGER:
                return Bound(self._of(x).most)
            case name if name in _UP_TO_ONE:
                self.require(x, FINITE if x in self._made_up else math.inf)
                return Bound(1)
            case "bernoulli" | "_softmax" | "_safe_softmax":
                return Bound(1)
            case "gelu":
                return Bound(self.require(x, _MOST_IN_GELU))
            case "cat":
                return Bound(max(self._of(each).most for each in given["tensors"]))
            case "where" | "masked_fill":
                return Bound(max(most("self"), most("other" if "other" in given else "value")))
            case "add" | "sub" | "rsub":
                a, b = self._of(x), self._of(given["other"])
                if node.name == "add" and given.get("alpha", 1) == 1 and not (a.least is None or b.least is None):
                    return Bound(a.most + b.most, a.least + b.least)
                return Bound((self.require(x, FINITE) + b.most) * max(self._of(given.get("alpha")).most, 1))
            case "mul":
                if normalized := _normalized(x, given["other"]) or _normalized(given["other"], x):
                    self.require(normalized, FINITE)
                    return Bound(2 * math.sqrt(self._number(normalized.shape[-1])))
                return Bound(most("self", "other"), 0 if x is given["other"] else None)
            case "div" if isinstance(given["other"], int | float) and given["other"] and not given.get("rounding_mode"):
                return Bound(most("self") / min(abs(float(given["other"])), 1))
            case "pow" if given.get("exponent") in (1, 2, 3):
                return Bound(most(*["self"] * int(given["exponent"])), 0 if given["exponent"] == 2 else None)
            case "rsqrt" if least := self._of(x).least:
                return Bound(least**-0.5)
            case "sum" | "mean" if given.get("dim"):
                count = math.prod(self._number(x.shape[dim]) for dim in given["dim"])
                return Bound(count * most("self"), None if self._of(x).least is None else 0)
            case "_log_softmax":
                return Bound(2 * most("self") + 64)
            case "mm" | "addmm" | "bmm":
                terms = 2 if node in self._averages else self._number(given["mat2"].shape[-2])
                first = "mat1" if "mat1" in given else "self"
                added = most("self", "beta") if "mat1" in given else 0
                return Bound(terms * most(first, "mat2") * self._of(given.get("alpha", 1)).most + added)
            case "native_layer_norm" if given["eps"] >= 2.0**-60:
                root = math.sqrt(math.prod(map(self._number, given["normalized_shape"])))
                mean = self.require(x, _MOST_LENGTH / root)
                scaled = 2 * root * (most("weight") if given["weight"] else 1) + most("bias")
                return Bound((scaled, mean, given["eps"] ** -0.5)[place])
            case "_scaled_dot_product_flash_attention_for_cpu":
                scores = self._number(x.shape[-1]) * most("query", "key") * max(abs(given["scale"] or 1), 1)
                return Bound(math.inf if scores > MOST_SCORE else (2 * most("value"), scores)[place])
        return None


def _normalized(x: Any, factor: Any) -> Value | None:
    """`x`, if the factor is `rsqrt(mean(x ** 2) + eps)` over its last dimension."""
    nodes = []
    for names in (("rsqrt",), ("add",), ("mean",), ("pow", "mul")):
        if not (isinstance(factor, Value) and factor.node.name in names and not factor.node.after):
            return None
        nodes.append(factor.node)
        factor = factor.node.source
    _, added, mean, squared = (node.given for node in nodes)
    is_square = factor is x and (squared.get("exponent") == 2 or squared.get("other") is x)
    is_by_rows = mean.get("dim") in ([-1], [len(factor.shape) - 1]) and mean["keepdim"]
    has_eps = isinstance(added["other"], float) and added["other"] >= 2.0**-60 and added.get("alpha", 1) == 1
    return factor if is_square and is_by_rows and has_eps else None
