"""C++ that may give an ATen op's bits with the kit's functions. A probe decides which of it does.

A routine takes the op's arguments by their names in its schema, and then its results. It returns
candidates, in which `$name` stands for the address of the file's tensor `name`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from agent.compiler.ops import Op, Variable
from flatten.ir.layout import Layout

_MOST_TRIAL_ELEMENTS = 128 << 20  # `matmul` tries itself out on a copy of each factor and three of the result


class Value(NamedTuple):
    """A tensor as a routine sees it: its name in the file, and its layout."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __str__(self) -> str:
        return f"${self.name}"

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def memory_order(self) -> list[int]:
        """Its dimensions that are longer than 1, the outermost first."""
        return sorted((dim for dim, size in enumerate(self.shape) if size > 1), key=lambda dim: -self.strides[dim])

    @property
    def is_dense(self) -> bool:
        return Layout("float32", self.shape, self.strides).is_dense


def candidates(op: Op, results: Sequence[str], layouts: Mapping[str, Layout]) -> list[str]:
    routine = _ROUTINES.get(op.name)
    arguments = op.by_name() if routine else None
    if not (routine and arguments and results):
        return []
    names = [*(each.name for each in arguments.values() if isinstance(each, Variable)), *results]
    if not all(name in layouts and layouts[name].dtype == "float32" and all(layouts[name].shape) for name in names):
        return []
    values = {name: Value(name, *layouts[name][1:]) for name in names}
    given = {key: values[each.name] if isinstance(each, Variable) else each for key, each in arguments.items()}
    return routine(given, *(values[name] for name in results))


def _products(a: Value, b: Value, c: Value, accumulate: bool = False) -> list[str]:
    """The kit's own product and the library's, of the last two dimensions. A third is indexed by `i`."""
    (m, k), n = a.shape[-2:], b.shape[-1]

    def fits_blas(x: Value) -> bool:
        (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
        return (across == 1 and down >= columns) or (down == 1 and across >= rows)

    def start(x: Value) -> str:
        return f"{x} + {x.strides[0]} * i" if len(x.shape) == 3 else str(x)

    if min(m, n, k) == 1 or not (fits_blas(a) and fits_blas(b)) or c.strides[-2:] != (n, 1):
        return []
    factors = ", ".join(f"{{{start(x)}, {x.strides[-2]}, {x.strides[-1]}}}" for x in (a, b))
    functions = ["matmul", "blas"] if m * k + k * n + 3 * m * n <= _MOST_TRIAL_ELEMENTS else ["blas"]
    return [
        f"{name}({{{m}, {n}, {k}, {factors}, {start(c)}, {n}{', true' if accumulate else ''}}});" for name in functions
    ]


def _mm(given: dict[str, Any], c: Value) -> list[str]:
    return _products(given["self"], given["mat2"], c)


def _addmm(given: dict[str, Any], c: Value) -> list[str]:
    bias, (m, n) = given["self"], c.shape
    if (given["alpha"], given["beta"], bias.shape, bias.strides) != (1, 1, (n,), (1,)):
        return []
    fill = f"FOR(i, 0, {m}) FOR(j, 0, {n}) {c}[{n} * i + j] = {bias}[j];"
    return [f"{fill}\n{product}" for product in _products(given["mat1"], given["mat2"], c, accumulate=True)]


def _bmm(given: dict[str, Any], c: Value) -> list[str]:
    loop = f"parallel(0, {c.shape[0]}, 1, [=](long first, long last) {{ FOR(i, first, last)"
    return [f"{loop} {product} }});" for product in _products(given["self"], given["mat2"], c)]


def _sum(given: dict[str, Any], y: Value) -> list[str]:
    x, dims = given["self"], given.get("dim")
    if not (isinstance(dims, list) and dims and x.shape and x.is_dense) or given["dtype"] is not None:
        return []
    order = x.memory_order
    summed = [place for place, dim in enumerate(order) if dim in dims or dim - len(x.shape) in dims]
    if not summed or summed[-1] - summed[0] >= len(summed):
        return []
    parts = order[: summed[0]], order[summed[0] : summed[-1] + 1], order[summed[-1] + 1 :]
    outer, terms, inner = (math.prod(x.shape[dim] for dim in part) for part in parts)
    if inner == 1:
        return [f"sum_rows({x}, {y}, {outer}, {terms});"]
    return [f"sum_columns({x}, {y}, {outer}, {terms}, {inner});"]


def _activation(function: str) -> Callable[..., list[str]]:
    def routine(given: dict[str, Any], y: Value) -> list[str]:
        if not all(x.is_dense and (x.shape, x.memory_order) == (y.shape, y.memory_order) for x in given.values()):
            return []
        # ATen takes two vectors at a time, of 8 or 16 lanes.
        return [f"{function}({', '.join(map(str, given.values()))}, {y}, {y.numel}, {step});" for step in (32, 16)]

    return routine


def _heads(x: Value) -> str:
    strides = (stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.strides, strict=False))
    return f"{{{x}, {', '.join(map(str, strides))}}}"


def _attention_fields(given: dict[str, Any], out: Value, logsumexp: Value, *grads: Value) -> str | None:
    q, k, v, mask, scale = (given[key] for key in ("query", "key", "value", "attn_mask", "scale"))
    if given["dropout_p"] != 0 or not isinstance(scale, float | None) or not isinstance(given["is_causal"], bool):
        return None
    if any(x.strides[3] != 1 or x.strides[2] < x.shape[3] or min(x.shape[2:]) == 1 for x in (q, k, v, out, *grads)):
        return None
    if mask and (len(mask.shape) != 4 or mask.strides[3] != 1 or mask.shape[3] != k.shape[2]):
        return None
    (batches, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    factor = numpy.float32(1 / math.sqrt(size) if scale is None else scale)
    numbers = f"{batches}, {heads}, {kv_heads}, {queries}, {keys}, {size}, {factor!s}f, {given['is_causal']}".lower()
    return f"{{{numbers}, {', '.join(map(_heads, filter(None, (q, k, v, out, logsumexp, mask))))}}}"


def _attention(given: dict[str, Any], out: Value, logsumexp: Value) -> list[str]:
    fields = _attention_fields(given, out, logsumexp)
    return [f"attention({fields});"] if fields else []


def _attention_backward(given: dict[str, Any], *results: Value) -> list[str]:
    grads = (given["grad_out"], *results)
    fields = _attention_fields(given, given["out"], given["logsumexp"], *grads)
    if not (fields and all(each.is_dense for each in results)):
        return []
    return [f"attention_backward({fields}, {{{', '.join(map(_heads, grads))}}});"]


_ROUTINES: dict[str, Callable[..., list[str]]] = {
    "mm": _mm,
    "addmm": _addmm,
    "bmm": _bmm,
    "sum": _sum,
    "silu": _activation("silu"),
    "silu_backward": _activation("silu_backward"),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
