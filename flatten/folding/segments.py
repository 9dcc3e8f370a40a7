"""Cut a trace into segments, one for each region's forward and backward, and find what flows between them."""

from dataclasses import dataclass, field
from itertools import groupby

from flatten.ir.trace import Node, Trace


@dataclass(eq=False)
class Segment:
    """The nodes of one region's forward or backward, which become one function."""

    region: int
    backward: bool
    prefix: str | None
    """The block's prefix, or None between blocks."""
    nodes: list[Node]
    arguments: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)
    """What this forward keeps for its own backward."""
    forward: "Segment | None" = None
    """The segment whose `saves` this backward takes."""

    @property
    def defined(self) -> list[int]:
        return [output for node in self.nodes for output in node.outputs if output is not None]


def cut_segments(trace: Trace) -> list[Segment]:
    repeatable = _repeatable_nodes(trace)
    own = [
        node
        for node in _with_outputs_in_their_layers(trace)
        if not any(output in repeatable for output in node.outputs)
    ]
    segments = [
        Segment(region, backward, trace.regions[region], _with_repeats(list(nodes), repeatable))
        for (region, backward), nodes in groupby(own, lambda node: (node.region, node.backward))
    ]
    forwards = {segment.region: segment for segment in segments if not segment.backward}
    for segment in segments:
        defined = set(segment.defined)
        needed = [value for node in segment.nodes for value in node.inputs if value not in defined]
        segment.arguments = list(dict.fromkeys(needed))
        if segment.backward and (forward := forwards.pop(segment.region, None)):
            wanted = set(segment.arguments)
            forward.saves = [value for value in (*forward.arguments, *forward.defined) if value in wanted]
            segment.forward = forward if forward.saves else None
            segment.arguments = [value for value in segment.arguments if value not in set(forward.saves)]
    passed = {trace.loss, *(value for segment in segments for value in segment.arguments)}
    for segment in segments:
        segment.results = [value for value in segment.defined if value in passed]
    return segments


def around_number(name: str, prefix: str | None) -> tuple[str, str] | None:
    """What stands before and after the block's number in an output's name, such as `cache.layers.3.keys`."""
    number = (prefix or "..").split(".")[-2]
    before, found, after = f"{name}.".partition(f".{number}.")
    return (f"{before}.", f".{after}"[:-1]) if found and number.isdigit() else None


def _with_outputs_in_their_layers(trace: Trace) -> list[Node]:
    """A block hands out those that bear its number. Were they passed on, the blocks could not be a loop."""
    regions = {value: node.region for node in trace.nodes if node.kind in ("op", "view") for value in node.outputs}
    last = {node.region: at for at, node in enumerate(trace.nodes) if not node.backward}
    placed = []
    for at, node in enumerate(trace.nodes):
        region = regions.get(node.inputs[0], 0) if node.kind == "output" else 0
        is_moved = around_number(node.key, trace.regions[region])
        placed.append((last[region], node.model_copy(update={"region": region})) if is_moved else (at, node))
    return [node for _, node in sorted(placed, key=lambda each: each[0])]


def _repeatable_nodes(trace: Trace) -> dict[int, Node]:
    """The step's inputs and the views of them, by value. Each function reads these anew.

    Were a view of a weight saved for backward, fsdp could never free the gathered weight.
    """
    found: dict[int, Node] = {}
    # An in-place view op changes what later views of its input mean.
    written = {node.inputs[0] for node in trace.nodes if node.inputs and node.op.endswith("_")}
    for node in trace.nodes:
        is_input = node.kind in ("weight", "batch", "constant", "grad_output")
        is_view = node.kind == "view" and all(value in found and value not in written for value in node.inputs)
        if is_input or (is_view and trace.loss not in node.outputs):
            found |= {output: node for output in node.outputs if output is not None}
    return found


def _with_repeats(nodes: list[Node], repeatable: dict[int, Node]) -> list[Node]:
    result: list[Node] = []
    present: set[int | None] = set()

    def add(node: Node) -> None:
        for value in node.inputs:
            if value in repeatable and value not in present:
                add(repeatable[value])
        result.append(node)
        present.update(node.outputs)

    for node in nodes:
        add(node)
    return result
