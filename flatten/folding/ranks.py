"""Make one body of all ranks' traces, by naming the literals that differ between them."""

from collections.abc import Sequence

from flatten.errors import FlatstepError
from flatten.folding.names import Names
from flatten.trace import Node, Trace


def merge_ranks(traces: Sequence[Trace]) -> tuple[Trace, dict[str, tuple[str, ...]]]:
    """Rank 0's trace with names in place of the differing literals, and each name's text by rank."""
    for rank, trace in enumerate(traces):
        _require_same_ops(traces[0], trace, rank)
    merged = traces[0].model_copy(deep=True)
    names, found = Names(["RANK", "FORMAT", "STORED", "UNITS"]), dict[tuple[str, ...], str]()

    def shared(texts: tuple[str, ...], hint: str) -> str:
        if len(set(texts)) == 1:
            return texts[0]
        if any(text.startswith("STORED") for text in texts):
            raise FlatstepError("A large tensor constant differs between ranks. Register it as a buffer.")
        if texts not in found:  # the same values get the same name, so that layers still fold
            found[texts] = names.new(hint.upper())
        return found[texts]

    for node, *peers in zip(merged.nodes, *(trace.nodes for trace in traces), strict=True):
        by_literal = zip(*(peer.literals for peer in peers), strict=True)
        node.literals = list(map(shared, by_literal, node.literal_hints))
    by_constant = zip(*(trace.constants for trace in traces), strict=True)
    merged.constants = [shared(texts, "tensor") for texts in by_constant]
    for prefix, shapes in merged.units.items():
        for name in shapes:
            shapes[name] = shared(tuple(trace.units[prefix][name] for trace in traces), "shape")
    return merged, {name: texts for texts, name in found.items()}


def _require_same_ops(first: Trace, other: Trace, rank: int) -> None:
    def structure(node: Node) -> tuple[object, ...]:
        return node.kind, node.key, node.template, node.inputs, node.outputs

    pairs = zip(first.nodes, other.nodes, strict=False)
    differing = next(((a, b) for a, b in pairs if structure(a) != structure(b)), None)
    if differing or len(first.nodes) != len(other.nodes):
        ours, theirs = (node.template or node.key for node in differing or (first.nodes[-1], other.nodes[-1]))
        raise FlatstepError(
            f"Ranks 0 and {rank} run different ops, and all ranks must share one file: {ours} against {theirs}. "
            "A branch on the rank or on a tensor's value does this, and so can shards of uneven size under tp."
        )
