"""Cross-entropy's two kernels. Between them only the logits and two floats a row are kept.

Eager's backward sums a row that holds one value and zeros, so no order of summing enters it. The sum over the rows
stays with ATen's `nll_loss`, which gets the picked log-probabilities as a problem with one class.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agent.compiler.cuda import orders, rows
from agent.compiler.cuda.numerics import rounded
from agent.compiler.expressions import Expression, Index, Position
from agent.compiler.trees import Kernel, Tree
from flatstep.files.layout import Layout

IGNORED = -100
"""The `ignore_index` of the problem with one class."""


class Loss(NamedTuple):
    """One use of cross-entropy."""

    logits: Layout
    labels: Layout
    ignore_index: int
    softmax_dtype: str
    loss_dtype: str
    grad_dtypes: Sequence[str]
    """What the logits' gradient is cast to afterwards, in order."""
    sizes: Mapping[str, int]
    """The named sizes, which the number of rows may follow."""

    def layouts(self) -> dict[str, Layout]:
        count = self.logits.shape[0]
        statistic, picked = (Layout(dtype, (count, 1), (1, 1)) for dtype in ("float32", self.loss_dtype))
        grad = self.logits._replace(dtype=[self.softmax_dtype, *self.grad_dtypes][-1])
        known = {"logits": self.logits, "labels": self.labels, "classes": Layout("int64", (count,), (1,))}
        return known | {"top": statistic, "log_sum": statistic, "picked": picked, "grad_picked": picked, "grad": grad}

    def forward(self) -> Kernel:
        def row(tree: Tree, index: Index) -> rows.Row:
            order = orders.of_softmax(self.logits.shape[1], self.logits._replace(dtype=self.softmax_dtype).itemsize)
            return rows.Row(tree, index, self.logits.shape, order)

        def top(tree: Tree, index: Index) -> Expression:
            return row(tree, index).top_and_sum(lambda at: tree.element("logits", at))[0]

        def log_sum(tree: Tree, index: Index) -> Expression:
            return tree.apply("logf({0})", row(tree, index).top_and_sum(lambda at: tree.element("logits", at))[1])

        def picked(tree: Tree, index: Index) -> Expression:
            logit = row(tree, index).fold(
                "Max", lambda at: [self._at_label(tree, at, tree.element("logits", at), "-INF")]
            )
            value = rows.log_softmax(tree, logit, top(tree, index), log_sum(tree, index), self.softmax_dtype)
            return rounded(tree, value, self.loss_dtype)

        def classes(tree: Tree, index: Index) -> Expression:
            """A label that is out of range stays so, and `nll_loss` then fails as in eager."""
            formula = f"({{0}} == {self.ignore_index} ? {IGNORED} : {{0}} < 0 || {{0}} >= {self.logits.shape[1]})"
            return tree.apply(formula, tree.element("labels", index))

        rules = {"picked": picked, "classes": classes, "top": top, "log_sum": log_sum}
        return Kernel(["logits", "labels"], list(rules), rules, self.layouts(), sizes=self.sizes)

    def backward(self) -> Kernel:
        def grad(tree: Tree, index: Index) -> Expression:
            top, log_sum, own = (
                tree.element(name, (index[0], Position())) for name in ("top", "log_sum", "grad_picked")
            )
            own = rounded(tree, own, self.softmax_dtype)
            output = rows.log_softmax(tree, tree.element("logits", index), top, log_sum, self.softmax_dtype)
            total = tree.apply("({0} + 0.0f)", own)  # the row's zeros turn -0 into 0
            value = rows.log_softmax_backward(
                tree, self._at_label(tree, index, own, "0.0f"), output, total, self.softmax_dtype
            )
            for dtype in self.grad_dtypes:
                value = rounded(tree, value, dtype)
            return value

        inputs = ["logits", "labels", "top", "log_sum", "grad_picked"]
        return Kernel(inputs, ["grad"], {"grad": grad}, self.layouts(), sizes=self.sizes)

    def _at_label(self, tree: Tree, index: Index, value: Expression, otherwise: str) -> Expression:
        label = tree.element("labels", index[:1])
        return tree.apply(f"({{0}} == int({{1}}) ? {{2}} : {otherwise})", tree.counter(index[1]), label, value)
