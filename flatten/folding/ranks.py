"""Make one body of all ranks' traces.

Literals that differ between ranks get names. An op that only some ranks run, as the padding of a
shorter shard is, gets a condition on the rank.
"""

from collections.abc import Iterator, Sequence

from flatstep.errors import FlatstepError
from flatten.ir.names import Names
from flatten.ir.trace import Node, Trace

_REARRANGEMENTS = ("constant_pad_nd", "clone", "_unsafe_view")

_Same = tuple[int, ...]
"""One value of the merged trace: its number on each rank."""


def merge_ranks(traces: Sequence[Trace]) -> tuple[Trace, dict[str, tuple[str, ...]]]:
    """The one trace, with rank 0's layouts, and the text of each name by rank."""
    if traces[0].second or (traces[0].loss is None and len(traces) == 1):
        return traces[0], {}
    merger = _Merger(traces)
    return merger.merge(), {name: texts for texts, name in merger.constants.items()}


class _Merger:
    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces = traces
        self.constants: dict[tuple[str, ...], str] = {}
        self._names = Names(["RANK", "FORMAT", "STORED", "UNITS", "EXPERT_UNITS"])
        self._merged = traces[0].model_copy(update={"nodes": [], "values": []}).model_copy(deep=True)
        self._numbers: dict[_Same, int] = {}

    def merge(self) -> Trace:
        traces, merged = self._traces, self._merged
        if merged.loss is not None:
            merged.grad_loss = self._define(tuple(trace.grad_loss or 0 for trace in traces))
        streams: list[Iterator[Node]] = [iter(trace.nodes) for trace in traces]
        heads = [next(stream, None) for stream in streams]
        while any(heads):
            ranks = self._take_from_all(heads) or self._take_from_some(heads)
            for rank in ranks:
                heads[rank] = next(streams[rank], None)
        if merged.loss is not None:
            merged.loss = self._numbers[tuple(trace.loss or 0 for trace in traces)]
        if len({len(trace.constants) for trace in traces}) > 1:
            raise FlatstepError("The ranks use different tensor constants. Register them as buffers.")
        for constant, *peers in zip(merged.constants, *(trace.constants for trace in traces), strict=True):
            if any(peer.is_stored for peer in peers) and any(peer != constant for peer in peers):
                raise FlatstepError("A large tensor constant differs between ranks. Register it as a buffer.")
            constant.expression = self._shared(tuple(peer.expression for peer in peers), "tensor")
        for packing, *others in zip(merged.packings, *(trace.packings for trace in traces), strict=True):
            for prefix, shapes in packing.units.items():
                for name in shapes:
                    shapes[name] = self._shared(tuple(other.units[prefix][name] for other in others), "shape")
        return merged

    def _take_from_all(self, heads: list[Node | None]) -> list[int]:
        nodes = [node for node in heads if node]
        if len(nodes) < len(heads) or len(set(map(_structure, nodes))) > 1:
            return []
        inputs = list(zip(*(node.inputs for node in nodes), strict=True))
        if not all(same in self._numbers for same in inputs):
            return []
        literals = zip(*(node.literals for node in nodes), strict=True)
        outputs = zip(*(node.outputs for node in nodes), strict=True)
        update = {
            "inputs": [self._numbers[same] for same in inputs],
            "literals": list(map(self._shared, literals, nodes[0].literal_hints)),
            "outputs": [None if same[0] is None else self._define(same) for same in outputs],
        }
        self._merged.nodes.append(nodes[0].model_copy(update=update))
        return list(range(len(heads)))

    def _take_from_some(self, heads: list[Node | None]) -> list[int]:
        """On the other ranks the op's result is its input, so each rank still runs just its own ops."""
        for node in sorted(filter(_is_rearrangement, heads), key=lambda node: node.kind == "view"):  # type: ignore[union-attr]
            assert node
            takers = {rank: head for rank, head in enumerate(heads) if head and _structure(head) == _structure(node)}
            sources = (s for s in reversed(self._numbers) if all(s[r] == head.inputs[0] for r, head in takers.items()))
            if len(takers) == len(heads) or (source := next(sources, None)) is None:
                continue
            by_rank = [takers.get(rank, node) for rank in range(len(heads))]
            literals = zip(*(each.literals for each in by_rank), strict=True)
            result = tuple(takers[rank].outputs[0] or 0 if rank in takers else x for rank, x in enumerate(source))
            update = {
                "kind": "op",
                "template": f"{node.template} if RANK in {list(takers)} else {{v[0]}}",
                "inputs": [self._numbers[source]],
                "literals": list(map(self._shared, literals, node.literal_hints)),
                "outputs": [self._define(result)],
            }
            self._merged.nodes.append(node.model_copy(update=update))
            return list(takers)
        texts = [f"{_called(node)} ({node.line})" if node else "nothing" for node in heads]
        rank = next((rank for rank, text in enumerate(texts) if text != texts[0]), 1)
        raise FlatstepError(
            f"Ranks 0 and {rank} run different ops, and all ranks must share one file: {texts[0]} against "
            f"{texts[rank]}. A branch on the rank or on a tensor's value does this."
        )

    def _define(self, same: _Same) -> int:
        self._numbers[same] = len(self._merged.values)
        self._merged.values.append(self._traces[0].values[same[0]])
        return self._numbers[same]

    def _shared(self, texts: tuple[str, ...], hint: str) -> str:
        if len(set(texts)) == 1:
            return texts[0]
        if texts not in self.constants:  # the same values get the same name, so that layers still fold
            self.constants[texts] = self._names.new(hint.upper())
        return self.constants[texts]


def _called(node: Node) -> str:
    return f"{node.namespace}.{node.op}" if node.op else node.key or "Python's own code"


def _structure(node: Node) -> tuple[object, ...]:
    return node.kind, node.key, node.template, tuple(output is None for output in node.outputs)


def _is_rearrangement(node: Node | None) -> bool:
    is_unary = node and len(node.inputs) == len(node.outputs) == 1 and not node.unpacks
    return bool(node and is_unary and (node.kind == "view" or node.op in _REARRANGEMENTS))
