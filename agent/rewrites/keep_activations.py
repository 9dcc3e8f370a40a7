"""Undo activation checkpointing: save what forward has computed, where backward would compute it again."""

import ast

from agent.compiler import NotApplicable
from agent.compiler.handovers import Handover, find_handovers
from agent.compiler.program import Function, Program, Statement

_RANDOM_STATE = ("get_rng_state", "set_rng_state")


def rewrite(program: Program) -> str:
    if not sum(_keep(program, handover) for handover in find_handovers(program)):
        raise NotApplicable("backward repeats nothing that forward has computed")
    return program.render()


def _keep(program: Program, handover: Handover) -> bool:
    forward, backward = handover.store.function, handover.pop.function
    repeats = {ours: theirs for ours, theirs in _repeats(handover).items() if not _is_free(backward, ours)}
    rest = [each for each in backward.statements if each not in repeats]
    # Between the first and the last of these lines, backward draws forward's random numbers again.
    states = [each for each in rest if _is_of_random_state(each)]
    replay = rest[rest.index(states[0]) : rest.index(states[-1])] if states else []
    if not repeats or not all(each in states or not each.code or _is_free(backward, each) for each in replay):
        return False

    backward.statements = [each for each in rest if each not in states]
    backward.drop_dead_code()
    read, pairs = {name for each in backward.statements for name in each.reads}, handover.pairs
    for repeat, original in repeats.items():
        pairs += [
            (_named(program, forward, original, place, backward, name), name)
            for place, name in enumerate(repeat.results)
            if name and name in read
        ]
    handover.set_pairs([(ours, theirs) for ours, theirs in pairs if theirs in read])
    read = {name for each in forward.statements for name in each.reads}
    forward.statements = [
        x for x in forward.statements if not (_is_of_random_state(x) and x.target and x.target not in read)
    ]
    return True


def _repeats(handover: Handover) -> dict[Statement, Statement]:
    """Each statement of backward that makes a call of forward's on the same values, with that one."""
    forward, backward = handover.store.function, handover.pop.function
    originals: dict[str, list[Statement]] = {}
    for statement in forward.statements:
        if statement.results and not _is_of_random_state(statement):
            originals.setdefault(statement.expression, []).append(statement)
    twins = {theirs: ours for ours, theirs in handover.pairs}
    own = {*backward.layouts, *(name for each in backward.statements for name in each.writes)}
    repeats = {}
    for statement in (each for each in backward.statements if each.results):
        (copy := Statement(statement.code)).rename(twins)
        found = originals.get(copy.expression)
        if not found or not own.intersection(statement.reads) <= twins.keys():
            continue
        # A call such as dropout gives another result each time, so equal ones are paired in their order.
        original = repeats[statement] = found[0] if len(found) == 1 and backward.is_pure(statement) else found.pop(0)
        twins |= {a: b for a, b in zip(statement.results, original.results, strict=False) if a and b}
    return repeats


def _is_free(function: Function, statement: Statement) -> bool:
    """A view, or the fetching of an input. Under fsdp a weight must not be saved."""
    op = function.op(statement)
    return function.is_pure(statement) and (not op or op.is_view)


def _is_of_random_state(statement: Statement) -> bool:
    return any(isinstance(node, ast.Attribute) and node.attr in _RANDOM_STATE for node in ast.walk(statement.node))


def _named(program: Program, forward: Function, original: Statement, place: int, backward: Function, name: str) -> str:
    """Forward's name for a result. One that forward had no use for gets a name now."""
    results = original.results
    if known := results[place]:
        return known
    new = results[place] = program.names.new(name.rstrip("0123456789").rstrip("_"))
    original.set_code(f"{', '.join(each or '_' for each in results)} = {original.expression}")
    if name in backward.layouts:
        forward.layouts[new] = backward.layouts[name]
    original.comment = ", ".join(str(forward.layouts[each]) for each in original.writes if each in forward.layouts)
    return new
