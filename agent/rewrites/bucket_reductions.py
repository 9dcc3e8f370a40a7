"""Reduce the gradients of neighbouring fsdp units in one collective.

Beyond two ranks an element's place in the buffer can decide the order of its sum. The gate then rejects
this rewrite, which is why it is apart from the gathers.
"""

from agent.compiler.program import Program
from agent.rewrites.fsdp_calls import BUCKET_ELEMENTS, pass_a_list, require_as_flattened
from flatten.folding.fsdp import REDUCE_GRADS

_REDUCE_GRADS = '''\
def reduce_grads(unit, grads, groups, pending):
    """Reduce the pending units once they fill a bucket, or with the root, which comes last."""
    pending.append(unit)
    shapes = unit_shapes(*pending)
    if not unit or sum(map(math.prod, shapes.values())) >= {most_elements:_}:
        reduce(grads, shapes, groups)
        pending.clear()'''


def rewrite(program: Program, most_elements: int = BUCKET_ELEMENTS) -> str:
    (reduce_grads,) = require_as_flattened(program, most_elements, REDUCE_GRADS)
    program.replace(reduce_grads, _REDUCE_GRADS.format(most_elements=most_elements))
    pass_a_list(program, "reduce_grads", program.names.new("pending"))
    return program.render()
