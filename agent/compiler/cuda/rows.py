"""ATen's CUDA ops that reduce the last dimension: sums, norms and softmax. `numerics` says how to read them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from agent.compiler.cuda import orders
from agent.compiler.cuda.numerics import FLOATS, number, rounded
from agent.compiler.cuda.orders import Order
from agent.compiler.expressions import Expression, Index
from agent.compiler.ops import Op, Variable
from agent.compiler.trees import Rule, Tree
from flatstep.files.layout import Layout
from flatstep.files.size import Size

_LONGEST_NORM = 1 << 24  # it counts in float32


class Fold(NamedTuple):
    """How a row is reduced."""

    kind: str
    """`Sum`, `Max` or `Moments`, from the kit's `folds.h`."""
    order: Order


class Row:
    """The row in which an element lies."""

    def __init__(self, tree: Tree, index: Index, shape: tuple[int, ...], order: Order) -> None:
        self._tree, self._row, self._shape, self._order = tree, index[: len(shape) - 1], shape, order

    def fold(self, kind: str, terms: Callable[[Index], Sequence[Expression]], field: str = "value") -> Expression:
        """Two terms are multiplied and added in one FMA."""
        reduction = self._tree.reduce(Fold(kind, self._order), self._row, self._shape, terms)
        return self._tree.apply(f"{{0}}.{field}", reduction)

    def top_and_sum(self, value: Callable[[Index], Expression]) -> tuple[Expression, Expression]:
        """What a softmax takes from its row."""
        top = self.fold("Max", lambda at: [value(at)])
        return top, self.fold("Sum", lambda at: [self._tree.apply("expf({0} - {1})", value(at), top)])


_Given = dict[str, Any]
"""An op's arguments by name, with each tensor's name in place of the tensor."""


def rules_for(op: Op, results: list[Layout | None], layouts: Mapping[str, Layout]) -> list[Rule] | None:
    """None if the op, or this use of it, is not in the table."""
    given = op.by_name() if op.name in _TABLE else None
    if not (given and op.source and results[0]):
        return None
    source = layouts[op.source]
    tensors = {key: value.name for key, value in given.items() if isinstance(value, Variable)}
    dtypes = {layouts[name].dtype for key, name in tensors.items() if key not in ("mean", "rstd")}
    if dtypes != {results[0].dtype} or source.dtype not in FLOATS or not source.shape or source.shape[-1] < 2:
        return None
    if isinstance(source.shape[-1], Size):
        return None  # the order of summing changes with the row's length
    last = len(source.shape) - 1
    if given.get("dim") not in (-1, last, [-1], [last]) and given.get("normalized_shape") != [source.shape[-1]]:
        return None
    if "normalized_shape" in given and (source.shape[-1] % orders.NORM.width or source.shape[-1] > _LONGEST_NORM):
        return None  # ATen has other kernels for these
    rules = _TABLE[op.name](op.name, given | tensors, source)
    return rules if rules and not any(results[len(rules) :]) else None


def _sum(name: str, given: _Given, x: Layout) -> list[Rule] | None:
    rows = math.prod(x.shape[:-1])
    order = orders.of_sum(rows, x.shape[-1], x.itemsize)
    if not (order and x.is_dense and x.strides[-1] == 1):
        return None
    factor = number(numpy.float32(rows) / numpy.float32(rows * x.shape[-1]))
    if isinstance(rows, Size):
        factor = f"({number(rows)} / {number(rows * x.shape[-1])})"

    def rule(tree: Tree, index: Index) -> Expression:
        total = Row(tree, index, x.shape, order).fold("Sum", lambda at: [tree.element(given["self"], at)])
        return rounded(tree, tree.apply(f"({{0}} * {factor})", total) if name == "mean" else total, x.dtype)

    return [rule]


def _norm(name: str, given: _Given, x: Layout) -> list[Rule] | None:
    weight, bias = given["weight"], given.get("bias")
    eps = numpy.finfo(numpy.float32).eps if given["eps"] is None else given["eps"]
    if (bias and not weight) or not isinstance(eps, float | numpy.float32):
        return None  # with a bias alone, ATen's FMA depends on the element's place
    is_centred = name == "native_layer_norm"

    def element(tree: Tree, index: Index) -> Expression:
        return tree.element(given["input"], index)

    def mean(tree: Tree, index: Index) -> Expression:
        return Row(tree, index, x.shape, orders.NORM).fold("Moments", lambda at: [element(tree, at)], "mean")

    def squares(tree: Tree, index: Index) -> Expression:
        row = Row(tree, index, x.shape, orders.NORM)
        if is_centred:
            return row.fold("Moments", lambda at: [element(tree, at)], "squares")
        return row.fold("Sum", lambda at: [element(tree, at), element(tree, at)])

    def rstd(tree: Tree, index: Index) -> Expression:
        return tree.apply(f"rsqrtf({{0}} / {number(x.shape[-1])} + {number(eps)})", squares(tree, index))

    def output(tree: Tree, index: Index) -> Expression:
        value = element(tree, index)
        value = tree.apply("({0} - {1})", value, mean(tree, index)) if is_centred else value
        value = tree.apply("({0} * {1})", rstd(tree, index), value)
        if bias:
            value = tree.apply("fmaf({0}, {1}, {2})", tree.element(weight, index), value, tree.element(bias, index))
        elif weight:
            value = tree.apply("({0} * {1})", tree.element(weight, index), value)
        return rounded(tree, value, x.dtype)

    return [output, mean, rstd] if is_centred else [output, rstd]


def _norm_backward(_: str, given: _Given, x: Layout) -> list[Rule] | None:
    """The input's gradient. The weight's is a sum over the rows, whose order depends on the card."""
    mean, weight, length = given.get("mean"), given["weight"], x.shape[-1]
    inverse = number(numpy.float32(1) / numpy.float32(length))

    def rule(tree: Tree, index: Index) -> Expression:
        def weighted(value: Expression, at: Index) -> Expression:
            return tree.apply("({0} * {1})", value, tree.element(weight, at)) if weight else value

        def grad(at: Index) -> Expression:
            return weighted(tree.element(given["grad_out"], at), at)

        def centred(at: Index) -> Expression:
            value = tree.element(given["input"], at)
            return tree.apply("({0} - {1})", value, tree.element(mean, at)) if mean else value

        row, rstd = Row(tree, index, x.shape, orders.NORM_BACKWARD), tree.element(given["rstd"], index)
        along = row.fold("Sum", lambda at: [rstd, tree.apply("({0} * {1})", grad(at), centred(at))])
        factors = tree.element(given["grad_out"], index), weighted(tree.apply(number(length)), index)
        value = tree.apply("fmaf({0}, {1}, -({2} * {3} * {4}))", *factors, centred(index), rstd, along)
        value = tree.apply("({0} - {1})", value, row.fold("Sum", lambda at: [grad(at)])) if mean else value
        return rounded(tree, tree.apply(f"({{0}} * ({inverse} * {{1}}))", value, rstd), x.dtype)

    return [rule]


def _softmax(name: str, given: _Given, x: Layout) -> list[Rule] | None:
    order = orders.of_softmax(x.shape[-1], x.itemsize)

    def rule(tree: Tree, index: Index) -> Expression:
        value = tree.element(given["self"], index)
        top, total = Row(tree, index, x.shape, order).top_and_sum(lambda at: tree.element(given["self"], at))
        if name == "_softmax":
            return rounded(tree, tree.apply("({0} / {1})", tree.apply("expf({0} - {1})", value, top), total), x.dtype)
        return log_softmax(tree, value, top, tree.apply("logf({0})", total), x.dtype)

    return [rule]


def log_softmax(tree: Tree, value: Expression, top: Expression, log_sum: Expression, dtype: str) -> Expression:
    return rounded(tree, tree.apply("({0} - {1} - {2})", value, top, log_sum), dtype)


def log_softmax_backward(tree: Tree, grad: Expression, output: Expression, total: Expression, dtype: str) -> Expression:
    return rounded(tree, tree.apply("fmaf(-expf({0}), {1}, {2})", output, total, grad), dtype)


def _softmax_backward(name: str, given: _Given, x: Layout) -> list[Rule] | None:
    order, is_log = orders.of_softmax_backward(x.shape[-1], x.itemsize), name.startswith("_log")

    def rule(tree: Tree, index: Index) -> Expression:
        def term(at: Index) -> Expression:
            grad, output = (tree.element(given[key], at) for key in ("grad_output", "output"))
            return grad if is_log else rounded(tree, tree.apply("({0} * {1})", grad, output), x.dtype)

        output = tree.element(given["output"], index)
        total = Row(tree, index, x.shape, order).fold("Sum", lambda at: [term(at)])
        if is_log:
            return log_softmax_backward(tree, term(index), output, total, x.dtype)
        return rounded(tree, tree.apply("fmaf(-{0}, {1}, {2})", output, total, term(index)), x.dtype)

    return [rule]


_TABLE: dict[str, Callable[[str, _Given, Layout], list[Rule] | None]] = {
    "sum": _sum,
    "mean": _sum,
    "_fused_rms_norm": _norm,
    "native_layer_norm": _norm,
    "_fused_rms_norm_backward": _norm_backward,
    "native_layer_norm_backward": _norm_backward,
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _softmax_backward,
}
