"""Gather neighbouring fsdp units in one collective. A gather only moves bytes, so any packing keeps the bits."""

from agent.compiler.program import Program
from agent.rewrites.fsdp_calls import BUCKET_ELEMENTS, calls_in_step, pass_a_list, require_as_flattened
from flatten.folding.fsdp import RESHARD, UNSHARD

_BUCKETS = '''\
def gather_buckets(most_elements):
    """Each unit's bucket: a run of neighbouring units that are gathered together."""
    buckets, run, total = {{}}, [], 0
    for unit, shapes in UNITS.items():
        elements = sum(map(math.prod, shapes.values()))
        if total + elements > most_elements:
            run, total = [], 0
        run.append(unit)
        total += elements
        buckets[unit] = run
    return buckets


GATHER_BUCKETS = gather_buckets({most_elements:_})'''

_UNSHARD = '''\
def unshard(unit, weights, shards, groups, held):
    """Gather the unit's bucket in place of the one that is held. The root, once gathered, stays."""
    if unit in held:
        return
    for name in unit_shapes(*filter(None, held)):
        del weights[name]
    held[:] = [each for each in GATHER_BUCKETS[unit] if each or not unit]
    weights.update(gather(shards, unit_shapes(*held), groups))'''


def rewrite(program: Program, most_elements: int = BUCKET_ELEMENTS) -> str:
    unshard, reshard = require_as_flattened(program, most_elements, UNSHARD, RESHARD)
    program.replace(unshard, _BUCKETS.format(most_elements=most_elements))
    program.replace(reshard, _UNSHARD)
    pass_a_list(program, "unshard", program.names.new("held"))
    for statement in calls_in_step(program, "reshard"):
        program.replace(statement, "")
    return program.render()
