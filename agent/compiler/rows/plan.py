"""Choose the values whose dead rows become zeros, and prove that no result of the step changes by that."""

import math
from typing import NamedTuple

from agent.compiler import NotApplicable
from agent.compiler.program import Function, Program
from agent.compiler.rows.axes import Axes, count_of, whole
from agent.compiler.rows.bounds import FINITE, MOST_SCORE, Bounds, Unbounded
from agent.compiler.rows.graph import RESHAPES, Graph, Node, Value
from agent.compiler.rows.needs import Needs, RowSet

_LIMITS = [2.0**exponent for exponent in range(16, 5, -1)]
"""For the weights. Trained models have single ones in the hundreds."""
_PRODUCTS = ("mm", "bmm")
_SUMS = (*_PRODUCTS, "sum", "embedding_dense_backward")
"""Each starts from +0, so the sign of a term of zero does not show in it. `signed_zeros` has the exception."""

Place = tuple[Function, str]
"""A variable of a function."""


class Mask(NamedTuple):
    """The rows of a value that are kept."""

    axes: Axes
    rows: RowSet
    work: int
    """The multiplications that one row takes in a step."""


class Plan:
    """What one variant of a file leaves out. Raises `NotApplicable` if that cannot be proven harmless."""

    def __init__(self, program: Program, is_second_variant: bool) -> None:
        self._graph = graph = Graph(program, is_second_variant)
        self.needs = Needs(graph, program.namespace["HALVES"]["grad_outputs"])
        self.masks: dict[Place, Mask] = {}
        self.functions = {node.function for node in graph.forward}
        self._made_up: dict[Value, None] = {}
        self._spread(self._choose_masks())
        self.partial_outputs = [node for node in graph.outputs.values() if self._reads_made_up(node)]
        self.gradients = self._follow_gradients()
        """Those that a step must look at."""
        for self.limit in _LIMITS:
            bounds = Bounds(self._made_up, self.needs.attended, self.limit, program.sizes.highest)
            try:
                self.inputs, self.gradient_limit = self._prove(bounds)
                return
            except Unbounded as failure:
                reason = str(failure)
        raise NotApplicable(f"a row that is left out might not be finite: {reason}")

    def _choose_masks(self) -> set[Value]:
        """The first factors of the products. A function has one mask for each, whichever layer it is called for."""
        needs, calls = self.needs, dict[Place, list[tuple[Value, Node]]]()
        for node in (node for node in self._graph.forward if node.name in ("mm", "addmm")):
            place, value = _before_reshapes(node)
            calls.setdefault(place, []).append((value, node))
        tokens = {count_of(axes) for x, need in needs.of.items() for axes in need if _has_tokens(x, axes)}
        masked = set()
        for place, products in calls.items():
            values, layout = [value for value, _ in products], place[0].layouts[place[1]]
            if not all(value in needs.of and not value.later_writes for value in values):
                continue
            rows = products[0][1].results[0].shape[0]
            for axes in needs.of[values[0]] if layout.dtype == "float32" and rows in tokens else ():
                is_plain = axes == whole(layout.shape, *(axis.dim for axis in axes)) and layout.is_dense
                if is_plain and count_of(axes) == rows and all(axes in needs.of[value] for value in values):
                    first, *others = dict.fromkeys(needs.of[value][axes] for value in values)
                    work = sum(int(math.prod(node.given["mat2"].shape)) for _, node in products)
                    self.masks[place] = Mask(axes, needs.pooled(axes, first, *others) if others else first, work)
                    masked.update(values)
                    break
        return masked

    def _reads_made_up(self, node: Node) -> bool:
        written = (result for write in node.after for result in write.results)
        return any(value in self._made_up for value in (*node.operands, *written))

    def _spread(self, masked: set[Value]) -> None:
        for node in self._graph.forward:
            is_reached = node not in self.needs.sinks and self._reads_made_up(node)
            for value in node.results:
                if value in masked or (is_reached and self.needs.of.get(value) != {}):
                    self._made_up[value] = None

    def _follow_gradients(self) -> list[Place]:
        """In a dead row a gradient is 0, but its sign may follow what was made up. So it must end in a sum."""
        gradients, doubtful = set[Value](), set[Value]()
        watched = [(function, name) for function, arguments in self._graph.calls for name in arguments]
        attended = {value.root for value in self.needs.attended.values() if value in self._made_up}
        for node in self._graph.backward:
            if node.entry.startswith("grad_outputs"):
                watched.append((node.function, node.results[0].name))
            elif gradients.isdisjoint(node.operands):
                self._made_up |= dict.fromkeys(node.results if self._reads_made_up(node) else ())
                continue
            gradients.update(node.results)
            is_product = node.name == "bmm" or "attention" in node.name
            if is_product and any(value.root in attended for value in node.operands):
                watched += [(node.function, name) for name, value in node.inputs.items() if value in gradients]
            if node.name not in _SUMS and (self._reads_made_up(node) or not doubtful.isdisjoint(node.operands)):
                is_norm = node.name == "native_layer_norm_backward"
                doubtful.update(x for x in node.results if not is_norm or x.shape == node.source.shape)
        if seen := [key for key, gradient in self._graph.grads.items() if gradient in doubtful]:
            raise NotApplicable(f"the gradient of {seen[0]} would show the rows that are left out")
        return list(dict.fromkeys(watched))

    def signed_zeros(self) -> tuple[list[Value], list[Node]]:
        """For a BLAS that keeps -0: the outputs and the products in which the sign of a zero would show."""
        reached, products = set(self._made_up), dict[Value, list[Node]]()
        for node in (*self._graph.forward, *self._graph.backward):
            reached.update(() if reached.isdisjoint(node.operands) else node.results)
            earlier = [product for value in node.operands for product in products.get(value, ())]
            for value in node.results if node.name not in _SUMS or node.name in _PRODUCTS else ():
                is_own_sum = node.name in _PRODUCTS or (node.name.endswith("backward") and len(node.results) > 1)
                products[value] = [node] if is_own_sum else list(dict.fromkeys(earlier))
        last = [node for grad in self._graph.grads.values() if grad in reached for node in products.get(grad, ())]
        if other := {node.name for node in last} - {*_PRODUCTS, "native_layer_norm_backward"}:
            raise NotApplicable(f"on this CPU, the sign of a zero from {min(other)} could follow the dead rows")
        outputs = (value for node in self._graph.outputs.values() for value in node.operands if value in reached)
        floats = [x for x in outputs if x not in self._made_up and x.layout and "float" in x.layout.dtype]
        return floats, [node for node in last if node.name in _PRODUCTS]

    def _prove(self, bounds: Bounds) -> tuple[list[Value], float]:
        """Returns the values that must be within the limit, and the limit for the gradients."""
        needs, forward = self.needs, set(self._graph.forward)
        for value in self._made_up:
            is_needed = value.node not in forward or any(map(needs.of.__contains__, value.node.results))
            if is_needed and value not in needs.masked:
                bounds.require_harmless(value)
        for node in filter(self._reads_made_up, self._graph.forward):
            if "attention" in node.name and node.results[0] in needs.of:  # its result may be exact, and so not met yet
                bounds.require_harmless(node.results[-1])
        for value in needs.scores if any(map(self._made_up.__contains__, needs.masked)) else ():
            bounds.require(value, MOST_SCORE)
        # The backward pass multiplies the gradient of a live query with the values of all keys.
        sums = [bounds.require(x, MOST_SCORE) * int(x.shape[-1]) for x in needs.attended.values() if x in self._made_up]
        return list(bounds.inputs), 2.0 ** math.floor(math.log2(FINITE / max(sums, default=1)))


def _before_reshapes(product: Node) -> tuple[Place, Value]:
    """Its first factor, as it was before its rows were put into one dimension. A mask there joins its kernel."""
    value = product.given.get("mat1", product.source)
    name = next(name for name, each in product.inputs.items() if each is value)
    while len(value.shape) < 3 and value.node.name in RESHAPES and _is_made_in(product.function, name):
        [(name, value)] = value.node.inputs.items()
    return (product.function, name), value


def _is_made_in(function: Function, name: str) -> bool:
    return any(name in statement.writes for statement in function.statements)


def _has_tokens(value: Value, axes: Axes) -> bool:
    """A classifier's head has a row for each text, and is not worth the trouble."""
    return bool(value.layout) and len(value.shape) == 3 and axes == whole(value.shape, 0, 1)
