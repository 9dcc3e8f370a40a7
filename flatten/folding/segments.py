"""Cut a trace into segments, one for each region's forward and backward, and find what flows between them."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby

from flatten.ir.trace import Node, Trace


@dataclass(eq=False)
class Segment:
    """The nodes of one region's forward or backward, or of a part of a block's, which become one function."""

    region: int
    backward: bool
    prefix: str | None
    """The block's prefix, or None between blocks. A part has that of the innermost module that holds it."""
    body: list["Node | Segment"]
    """Its statements. A segment among them is a call of that part."""
    arguments: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)
    """What this forward keeps for its own backward."""
    forward: "Segment | None" = None
    """The segment whose `saves` this backward takes."""
    name: str = ""
    """Of a part: what to call its function."""
    label: str = ""
    """Of a part: what follows the prefix in its key in `saved`."""
    activations: Container[int] = ()
    """Of a part: the values of its block that are no gradients, whether saved or computed again."""
    numbers: Mapping[str, str] = field(default_factory=dict)
    """The literals that are names, with the number that each stands for in this block."""

    @property
    def nodes(self) -> list[Node]:
        """With those of its parts."""
        return [node for each in self.body for node in (each.nodes if isinstance(each, Segment) else [each])]

    @property
    def parts(self) -> list["Segment"]:
        return [each for each in self.body if isinstance(each, Segment)]

    @property
    def defined(self) -> list[int]:
        return [output for node in self.nodes for output in node.outputs if output is not None]


def cut_segments(trace: Trace) -> list[Segment]:
    repeatable = repeatable_nodes(trace)
    segments = [
        Segment(region, backward, trace.regions[region], with_repeats(nodes, repeatable))
        for (region, backward), nodes in groupby(
            own(trace.nodes, repeatable), lambda node: (node.region, node.backward)
        )
    ]
    for forward, backward in pairs_of(segments):
        connect(forward, backward)
    passed = {trace.loss, *(value for segment in segments for value in segment.arguments)}
    for segment in segments:
        segment.results = [value for value in segment.defined if value in passed]
    return segments


def pairs_of(segments: list[Segment]) -> list[tuple[Segment, Segment | None]]:
    """Each region's forward with its first backward, and each other segment alone."""
    forwards = {segment.region: segment for segment in segments if not segment.backward}
    pairs: dict[Segment, Segment | None] = {}
    for segment in segments:
        if segment.backward and segment.region in forwards:
            pairs[forwards.pop(segment.region)] = segment
        else:
            pairs[segment] = None
    return list(pairs.items())


def connect(forward: Segment, backward: Segment | None) -> None:
    """Find the arguments of both, and what the one saves for the other."""
    forward.arguments = _needed(forward)
    if backward:
        wanted = dict.fromkeys(_needed(backward))
        forward.saves = [value for value in (*forward.arguments, *forward.defined) if value in wanted]
        backward.forward = forward if forward.saves else None
        backward.arguments = [value for value in wanted if value not in forward.saves]


def _needed(segment: Segment) -> list[int]:
    defined = set(segment.defined)
    read = (value for each in segment.body for value in (each.arguments if isinstance(each, Segment) else each.inputs))
    return [value for value in dict.fromkeys(read) if value not in defined]


def repeatable_nodes(trace: Trace) -> dict[int, Node]:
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


def own(nodes: Iterable[Node], repeatable: Mapping[int, Node]) -> list[Node]:
    """Those that are not repeatable."""
    return [node for node in nodes if not any(output in repeatable for output in node.outputs)]


def with_repeats(body: Iterable[Node | Segment], repeatable: Mapping[int, Node]) -> list[Node | Segment]:
    """With each repeatable node before the first statement that reads it."""
    result: list[Node | Segment] = []
    present: set[int | None] = set()

    def add(each: Node | Segment) -> None:
        if not isinstance(each, Segment):
            for value in each.inputs:
                if value in repeatable and value not in present:
                    add(repeatable[value])
            present.update(each.outputs)
        result.append(each)

    for each in body:
        add(each)
    return result
