"""Save less for backward, and compute there again what a fused kernel gets for a few instructions.

Eager saves both SwiGLU's input and its silu, and a norm's input again in float32. Of such values the cheapest set from
which all follow is saved. Alone this is slower; `fuse_kernels` then takes the repeated ops into the kernels that
read them.
"""

import networkx

from agent.compiler import NotApplicable
from agent.compiler.cuda.backend import Cuda
from agent.compiler.cuda.numerics import rule_for
from agent.compiler.groups import Grouper
from agent.compiler.handovers import Handover, find_handovers
from agent.compiler.program import Function, Program, Statement

_SOURCE, _SINK = "source", "sink"


def rewrite(program: Program) -> str:
    if program.device_type != "cuda":
        raise NotApplicable("it is for CUDA")
    for handover in find_handovers(program):
        forward, backward = (Grouper(end.function, Cuda(), program.namespace) for end in (handover.store, handover.pop))
        kept = _cheapest_to_save(handover, forward, backward)
        _Replay(program, handover, forward, kept).apply()
    return program.render()


def _is_pointwise(function: Function, statement: Statement) -> bool:
    op, layout = function.op(statement), function.layouts.get(statement.target or "")
    return bool(op and layout and op.is_pure and rule_for(op, layout, function.layouts))


def _cheapest_to_save(handover: Handover, forward: Grouper, backward: Grouper) -> set[str]:
    """A minimum cut between what only forward makes and what backward reads. An edge with no capacity is never cut."""
    function = handover.store.function
    graph: networkx.DiGraph[object] = networkx.DiGraph()
    graph.add_nodes_from((_SOURCE, _SINK))
    # What ATen reads in backward must be in memory anyway.
    needed = {
        forward.base(ours)
        for ours, theirs in handover.pairs
        if ours not in function.layouts or not all(each in backward.rules for each in backward.readers(theirs))
    }
    written = {forward.base(name) for each in function.statements if function.may_write(each) for name in each.reads}
    makers = {name: statement for statement in function.statements for name in statement.writes}
    for name, layout in function.layouts.items():
        if name in forward.views:
            continue
        maker = makers.get(name)
        is_weight = bool(maker and not function.op(maker) and function.is_pure(maker))  # under fsdp it must be freed
        cost = {} if is_weight and name not in needed else {"capacity": 0 if name in needed else layout.nbytes}
        graph.add_edge(("made", name), ("read", name), **cost)
        sources = [forward.base(each) for each in maker.reads if each in function.layouts] if maker else []
        if maker and _is_pointwise(function, maker) and written.isdisjoint([name, *sources]):
            graph.add_edges_from((("read", source), ("made", name)) for source in sources)
        else:
            graph.add_edge(_SOURCE, ("made", name))
    saved = {forward.base(ours) for ours, _ in handover.pairs}
    graph.add_edges_from((("read", name), _SINK) for name in saved)
    try:
        _, (before, after) = networkx.minimum_cut(graph, _SOURCE, _SINK)  # of equal cuts, the nearest to the sink
    except networkx.NetworkXUnbounded:  # a weight is saved as it is
        return saved
    return needed | {name for name in function.layouts if ("made", name) in before and ("read", name) in after}


class _Replay:
    """Saves the `kept` tensors, and copies into backward the statements that lead from those to the others."""

    def __init__(self, program: Program, handover: Handover, forward: Grouper, kept: set[str]) -> None:
        self._program, self._handover, self._base, self._kept = program, handover, forward.base, kept
        self._forward, self._backward = handover.store.function, handover.pop.function
        self._makers = {name: statement for statement in self._forward.statements for name in statement.writes}
        self._pairs = [(ours, theirs) for ours, theirs in handover.pairs if self._base(ours) in kept]
        self._names = dict(self._pairs)
        """Backward's name for each value of forward that it has."""

    def apply(self) -> None:
        dropped = {theirs: ours for ours, theirs in self._handover.pairs if (ours, theirs) not in self._pairs}
        if not dropped:
            return
        statements: list[Statement] = []
        for statement in self._backward.statements:
            renames = {name: self._make(dropped[name], statements) for name in statement.reads if name in dropped}
            statement.rename(renames)
            statements.append(statement)
        self._backward.statements = statements
        self._handover.set_pairs(self._pairs)

    def _make(self, name: str, statements: list[Statement]) -> str:
        """Backward's name for the value. What it takes to have it there is added to `statements`."""
        if name in self._names:
            return self._names[name]
        new = self._names[name] = self._program.names.new(name.rstrip("0123456789").rstrip("_"))
        if self._base(name) in self._kept:
            self._pairs.append((name, new))
            return new
        maker = self._makers[name]
        copy = Statement(maker.code, maker.comment)
        copy.rename({each: self._make(each, statements) for each in maker.reads if each in self._forward.layouts})
        targets = ", ".join(new if each == name else "_" for each in maker.results)
        copy.set_code(f"{targets} = {copy.expression}")
        self._backward.layouts[new] = self._forward.layouts[name]
        self._backward.released.add(new)
        statements.append(copy)
        return new
