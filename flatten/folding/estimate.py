"""What a traced step will need, worked out from the trace alone."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from flatten.folding.driver import units_of
from flatten.folding.segments import cut_segments
from flatten.ir.trace import Packing, Trace

_COLLECTIVES = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}


@dataclass
class Estimate:
    """The memory and the collectives of one rank's step."""

    weight_bytes: int
    """This rank's parameters and buffers."""
    peak_bytes: int
    """Its tensors at their most, weights included. Sizes that depend on the data count as 0."""
    collectives: dict[str, int]
    """A step's calls, by kind and mesh axis."""


def estimate(trace: Trace) -> Estimate:
    sizes = {node.key: trace.values[node.outputs[0] or 0].nbytes for node in trace.nodes if node.kind == "weight"}
    units = {
        name: (packing, unit) for packing in trace.packings for unit, names in packing.units.items() for name in names
    }

    def stored(name: str) -> int:
        return _as_reduced(sizes[name], units[name][0]) // units[name][0].shards if name in units else sizes[name]

    end = len(trace.nodes)
    changes = [0] * (end + 2)

    def hold(count: int, first: int, last: int) -> None:
        changes[first] += count
        changes[last + 1] -= count

    reduced_at = {units[n.key][1]: i for i, n in enumerate(trace.nodes) if n.kind == "grad" and n.key in units}
    born: dict[int, int] = {}
    last_use: dict[int, int] = {}
    for index, node in enumerate(trace.nodes):
        until = index
        if node.kind == "grad" and node.key in units:
            packing, unit = units[node.key]
            until = reduced_at[unit]
            hold(_as_reduced(sizes[node.key], packing), until, until)  # the packed copy
            hold(stored(node.key), until, end)
        elif node.kind == "grad":
            until = end
        for value in (*node.inputs, *(output for output in node.outputs if output is not None)):
            while (base := trace.values[value].base) is not None:
                value = base
            if node.kind != "weight" and value in node.outputs:
                born[value] = index
            last_use[value] = max(last_use.get(value, 0), until)
    for value, index in born.items():
        hold(trace.values[value].nbytes, index, last_use[value])

    gathered: Counter[str] = Counter()
    for name, (packing, unit) in units.items():
        region = next((each for each in trace.regions if each and unit.startswith(each)), "")
        gathered[region] += sizes[name] if packing.gathers else 0
    hold(gathered[""], 0, end)
    for index, node in enumerate(trace.nodes):
        hold(gathered[trace.regions[node.region] or "between blocks"], index, index)
    weight_bytes = sum(map(stored, sizes))
    return Estimate(weight_bytes, weight_bytes + max(accumulate(changes)), _collectives(trace))


def _as_reduced(count: int, packing: Packing) -> int:
    """Under mixed precision, shards and reductions are float32 where the step has 16 bits."""
    return count * (2 if packing.cast else 1)


def _collectives(trace: Trace) -> dict[str, int]:
    calls: Counter[str] = Counter()
    for node in trace.nodes:
        if node.axis:
            calls[f"{_COLLECTIVES.get(node.op, node.op)} on {node.axis}"] += 1
    segments = cut_segments(trace)
    for packing in trace.packings:
        prefix = packing.axis_prefix
        owners = {name: unit for unit, names in packing.units.items() for name in names}
        gathers = sum(len(units_of(segment, "weight", owners)) for segment in segments) + bool(packing.units.get(""))
        reductions = len({owners[node.key] for node in trace.nodes if node.kind == "grad" and node.key in owners})
        if packing.shards > 1:
            calls[f"all_gather on {prefix}fsdp"] += gathers
            calls[f"reduce_scatter on {prefix}fsdp"] += reductions
        if packing.replicas > 1:
            calls[f"all_reduce on {prefix}dp"] += reductions
    return dict(sorted((+calls).items()))
