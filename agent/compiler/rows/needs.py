"""Go backwards from the outputs that get a gradient, and work out which rows of each value they need."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from agent.compiler.rows.axes import Axes, Shape, count_of, moved, reshaped, whole
from agent.compiler.rows.bounds import POINTWISE
from agent.compiler.rows.graph import RESHAPES, Graph, Node, Value

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
SOFTMAXES = ("_softmax", "_safe_softmax")
_COSTLY = ("mm", "addmm", "bmm", "baddbmm", "convolution", "embedding", ATTENTION)


class Formula(NamedTuple):
    """Code for a tensor that is cheap to compute before the forward pass. Each `{}` stands for one of the `parts`."""

    template: str
    parts: "tuple[Formula | Value, ...]" = ()


class Pool(NamedTuple):
    """All rows that any layer needs, among `size` of them. It stands for each set that attention widens."""

    size: int


RowSet = Formula | Pool
Need = dict[Axes, RowSet]
"""An element is needed only if it lies in each of these sets. So an empty one needs all."""


class Attention(NamedTuple):
    """The `keys` hold all that the `queries` see. None is all queries."""

    queries: Pool | None
    keys: Pool
    shape: tuple[int, ...]
    bias: Formula
    is_causal: bool


class Needs:
    """Each rule says what a node's inputs must hold for its results to be right where they are needed."""

    def __init__(self, graph: Graph, seeded: Iterable[str]) -> None:
        self.of: dict[Value, Need] = {}
        """A value that nothing needs is not in it."""
        self.members: dict[Pool, dict[Formula, None]] = defaultdict(dict)
        self.attentions: dict[Attention, None] = {}
        self.sinks: set[Node] = set()
        """Those whose results are right in full, though they take only some rows."""
        self.masked: set[Value] = set()
        """Scores that have their mask."""
        self.scores: list[Value] = []
        """Those before that, which must be too small to undo a mask."""
        self.attended: dict[Node, Value] = {}
        """What each attention multiplies its weights with."""
        self._cheap: set[Value] = set()
        for node in graph.forward:
            is_plain = node.op and node.given and (node.op.is_pure or node.name != "bernoulli") and not _draws(node)
            inputs = [*node.inputs.values(), *(result for write in node.after for result in write.results)]
            if node.entry or (is_plain and node.name not in _COSTLY and self._cheap.issuperset(inputs)):
                self._cheap.update(node.results)
        self._need_all(graph.outputs[name] for name in seeded)
        self._need_all(node for node in graph.outputs.values() if node.after)
        for node in reversed(graph.forward):
            if node.after or not node.given or _draws(node):
                self._need_all([node])
            for result in filter(self.of.__contains__, node.results):
                rules = list(self._rule(node, result, self.of[result])) if node.given else []
                for value in node.operands:
                    for need in [need for each, need in rules if each is value] or [{}]:
                        self._join(value, need)

    def _need_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            for value in (*node.operands, *(result for write in node.after for result in write.results)):
                self.of[value] = {}

    def _join(self, value: Value, need: Need) -> None:
        known = self.of.get(value, need)
        common = {axes: (rows, known[axes]) for axes, rows in need.items() if axes and axes in known}
        self.of[value] = {axes: a if a == b else self.pooled(axes, a, b) for axes, (a, b) in common.items()}

    def pooled(self, axes: Axes, *sets: RowSet) -> Pool:
        pool = Pool(count_of(axes))
        self.members[pool] |= {each: None for each in sets if isinstance(each, Formula)}
        return pool

    def _rule(self, node: Node, result: Value, need: Need) -> Iterator[tuple[Value, Need]]:
        """An input that is not named is needed in full."""
        name, given, shape = node.name, node.given, result.shape
        if not (node.operands and all(each.layout for each in node.operands) and isinstance(node.source, Value | list)):
            return
        if picked := self._picked(node):
            self.sinks.add(node)
            yield node.source, picked
        elif name in POINTWISE or name in ("expand", "clone"):
            yield from ((each, _broadcast(need, shape, each.shape)) for each in node.operands)
        elif name == "cat":
            beside = _moved(need, _all_but(shape, given["dim"]))  # a new cache joins its keys to an empty tensor
            yield from ((each, need if each.shape == shape else beside) for each in node.operands)
        elif name in RESHAPES or (name == "slice" and shape == node.source.shape):
            yield node.source, _reshaped(need, shape, node.source.shape)
        elif name in ("mm", "addmm"):
            yield given.get("mat1", node.source), _moved(need, {0: 0})
        elif name == "bmm":
            yield node.source, _moved(need, {0: 0, 1: 1})
            yield given["mat2"], _moved(need, {0: 0, 2: 2}) | self._values_of(node, _moved(need, {0: 0, 1: 1}))
        elif name in SOFTMAXES:
            queries = _moved(need, _all_but(shape, given["dim"]))
            yield node.source, queries | self._keys_of_softmax(node, queries)
        elif name == ATTENTION:
            yield from self._flash_attention(node, _moved(need, {0: 0, 1: 1, 2: 2}))
        elif name == "slice" and (earlier := _before_slice(node, need)):
            yield node.source, earlier
        elif (dims := _kept_dims(node, result)) is not None:
            yield node.source, _moved(need, dims)

    def _picked(self, node: Node) -> Need:
        """For an op that takes some rows, and makes no use of the others."""
        name, given, x = node.name, node.given, node.source
        if name == "nll_loss_forward" and len(x.shape) == 2 and given["target"] in self._cheap:
            return {whole(x.shape, 0): Formula(f"{{}} != {given['ignore_index']}", (given["target"],))}
        if not (isinstance(x, Value) and len(x.shape) == 3):
            return {}
        none = f'torch.zeros({list(x.shape[:2])}, dtype=torch.bool, device="cpu")'
        rows = None
        if name == "select" and given["dim"] % 3 < 2:
            place = f'torch.tensor({given["index"]!r}, device="cpu")'
            rows = Formula(f"{none}.index_fill_({given['dim'] % 3}, {place}, True)")
        elif name == "index" and len(given["indices"]) == 2 and self._cheap.issuperset(given["indices"]):
            rows = Formula(f'{none}.index_put_([{{}}, {{}}], torch.tensor(True, device="cpu"))', (*given["indices"],))
        elif name == "sum" and x.node.name == "mul" and given.get("dim") in ([1], [-2]):
            factors = (each for each in x.node.operands if each in self._cheap and each.shape[:-1] == x.shape[:-1])
            rows = next((Formula("({} != 0).any(-1)", (each,)) for each in factors), None)
        return {whole(x.shape, 0, 1): rows} if rows else {}

    def _values_of(self, product: Node, queries: Need) -> Need:
        """If the first factor has the weights of an attention, the second is needed only at the keys that are seen."""
        weights = product.source
        while (node := weights.node).name in (*RESHAPES, "expand", "clone", "mul") and not node.after:
            if not isinstance(node.source, Value) or math.prod(node.source.shape) != math.prod(weights.shape):
                return {}
            weights = node.source
        if node.name not in SOFTMAXES or node.after or weights.shape[-2:] != product.source.shape[-2:]:
            return {}
        keys = self._keys_of_softmax(node, _reshaped(queries, product.source.shape, weights.shape))
        self.attended[product] = product.given["mat2"]
        return _moved(_reshaped(keys, weights.shape, product.source.shape), {0: 0, 2: 1})

    def _keys_of_softmax(self, node: Node, queries: Need) -> Need:
        shape = node.source.shape
        if len(shape) != 4 or node.given["dim"] % 4 != 3 or not (bias := self._bias_in(node.source)):
            return {}
        return {whole(shape, 0, 3): self._keys(shape, queries, bias, is_causal=False)}

    def _flash_attention(self, node: Node, queries: Need) -> Iterator[tuple[Value, Need]]:
        given = node.given
        query, key, mask = given["query"], given["key"], given["attn_mask"]
        # Its backward pass computes the scores again. Unless the scale is a power of two, it rounds them in another
        # way, and a large score in any row can then make a NaN. No bound from the weights is tight enough for that.
        if math.frexp(given["scale"] or query.shape[-1] ** -0.5)[0] != 0.5:
            return
        yield query, queries
        bias = self._bias_in(mask) if mask else None
        if bias or given["is_causal"]:
            shape = (*query.shape[:3], key.shape[2])
            keys: Need = {whole(key.shape, 0, 2): self._keys(shape, queries, bias or Formula("0"), given["is_causal"])}
            yield from ((key, keys), (given["value"], keys))
        self.attended[node] = given["value"]

    def _keys(self, shape: tuple[int, ...], queries: Need, bias: Formula, is_causal: bool) -> Pool:
        axes, keys = whole(shape, 0, 2), self.pooled(whole(shape, 0, 3))
        pool = self.pooled(axes, queries[axes]) if axes in queries else None
        self.attentions[Attention(pool, keys, shape, bias, is_causal)] = None
        return keys

    def _bias_in(self, value: Any) -> Formula | None:
        """The part of some scores that follows from the masks, if they have one."""
        if not isinstance(value, Value):
            return None
        if value in self._cheap and not value.later_writes:
            return Formula("{}", (value,))
        node, given, found = value.node, value.node.given, None
        if node.after or not node.given:
            pass
        elif node.name in (*RESHAPES, "clone") and node.source.shape == value.shape:
            found = self._bias_in(node.source)
        elif node.name == "add" and given.get("alpha", 1) == 1:
            parts = list(filter(None, (self._bias_in(given["self"]), self._bias_in(given["other"]))))
            found = Formula(" + ".join(["{}"] * len(parts)), (*parts,)) if parts else None
        elif node.name in ("where", "masked_fill") and (mask := given.get("condition") or given["mask"]) in self._cheap:
            sides = (given["self"], given["other"]) if node.name == "where" else (given["value"], given["self"])
            parts = [self._bias_in(x) or Formula("0.0" if isinstance(x, Value) else _number(x)) for x in sides]
            found = Formula("torch.where({}, {}, {})", (mask, *parts))
        if found:
            self.masked.add(value)
        else:
            self.scores.append(value)
        return found


def _draws(node: Node) -> bool:
    """Or has another effect than its result and a write to its first argument."""
    op = node.op
    return bool(op and not op.is_pure and node.name not in (*POINTWISE, "copy", "fill", "zero", "empty_like"))


def _number(argument: Any) -> str:
    return getattr(argument, "text", None) or repr(float(argument))


def _moved(need: Need, dims: dict[int, int]) -> Need:
    return {new: rows for axes, rows in need.items() if (new := moved(axes, dims))}


def _reshaped(need: Need, shape: Shape, new_shape: Shape) -> Need:
    return {new: rows for axes, rows in need.items() if (new := reshaped(axes, shape, new_shape))}


def _broadcast(need: Need, shape: Shape, smaller: Shape) -> Need:
    lead = len(shape) - len(smaller)
    return _moved(need, {dim + lead: dim for dim, size in enumerate(smaller) if size == shape[dim + lead]})


def _all_but(shape: Shape, *dims: int) -> dict[int, int]:
    return {dim: dim for dim in range(len(shape)) if dim not in [each % len(shape) for each in dims]}


def _kept_dims(node: Node, result: Value) -> dict[int, int] | None:
    """For an op on one tensor: the dimensions of the result that it leaves alone, and where each was before."""
    given = node.given
    shape = node.source.shape if isinstance(node.source, Value) else ()
    order = list(range(len(shape)))
    match node.name:
        case "t" | "transpose" if len(shape) > 1:
            a, b = given.get("dim0", 0), given.get("dim1", 1)
            order[a], order[b] = order[b], order[a]
            return dict(enumerate(order))
        case "permute":
            return {place: order[dim] for place, dim in enumerate(given["dims"])}
        case "slice" | "split" | "split_with_sizes" | "_log_softmax" if shape:
            return _all_but(shape, given["dim"])
        case "native_layer_norm":
            return _all_but(shape, *order[-len(given["normalized_shape"]) :])
        case "select" | "unbind":
            return dict(enumerate(_all_but(shape, given["dim"])))
        case "sum" | "mean" if given.get("dim") and shape:
            kept = _all_but(shape, *given["dim"])
            return kept if len(result.shape) == len(shape) else dict(enumerate(kept))
    return None


def _before_slice(node: Node, need: Need) -> Need:
    """For a slice of the rows themselves, as when a loss shifts the logits."""
    given, before, after = node.given, node.source.shape, node.results[0].shape
    if len(before) != 3 or given["dim"] % 3 == 2:
        return {}
    rows = need.get(whole(after, 0, 1))
    if not isinstance(rows, Formula):
        rows = Formula(f'torch.ones({list(after[:2])}, dtype=torch.bool, device="cpu")')
    where = f"{given['dim'] % 3}, {given['start']!r}, {given['end']!r}, {given['step']!r}"
    none = f'torch.zeros({list(before[:2])}, dtype=torch.bool, device="cpu")'
    return {whole(before, 0, 1): Formula(f"{none}.slice_scatter({{}}.view({list(after[:2])}), {where})", (rows,))}
