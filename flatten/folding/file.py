"""Put a rank file together."""

from collections.abc import Sequence

from flatstep.files.rank_files import CONSTANTS_BEGIN, CONSTANTS_END, FORMAT, constants_name, manifest_name
from flatstep.files.update import Update
from flatten.folding import halves
from flatten.folding.driver import print_halves, print_step
from flatten.folding.fsdp import print_fsdp
from flatten.folding.functions import Functions
from flatten.folding.ranks import merge_ranks
from flatten.folding.update import print_update
from flatten.ir.trace import Trace

_DOCSTRING = '''\
"""One rank's forward and backward of {name} on {target}, as ATen ops.

step(weights, batch, grad_loss, groups) returns (loss, grads).
weights: this rank's parameters and buffers by name. batch: the batch's tensors by name.
grad_loss: the loss's own gradient, a scalar tensor. groups: process groups by mesh axis.
grads: this rank's gradients by parameter name.
A comment gives each value's dtype and shape on rank 0, and its strides unless it is contiguous.{dynamic}
"""'''

_EXPECT = '''\
def expect(found, traced, where):
    """The model read this value in Python, so the ops that follow are right for that value alone."""
    if found != traced:
        raise RuntimeError(f"{where} reads a value that was {traced} when it was traced and is {found} now")'''


def print_rank_files(traces: Sequence[Trace], name: str, target: str, update: Update | None = None) -> tuple[str, ...]:
    trace, rank_constants = merge_ranks(traces)
    has_stored, has_halves = any(constant.is_stored for constant in trace.constants), trace.loss is None
    functions = Functions()
    more = ", groups" if has_halves and len(traces) > 1 else ""
    if has_halves:
        entries = [*print_halves(trace, functions, more), halves.STEP.substitute(more=more)]
    else:
        entries = [print_step(trace, functions)]

    standard, imports, definitions = [], ["import torch"], ["aten = torch.ops.aten"]
    if trace.packings:
        standard.append("import math")
        imports.append("import torch.distributed as dist")
    if any(node.namespace == "c10d" for node in trace.nodes):
        definitions.append("c10d = torch.ops._c10d_functional")
    standard += ["import json"] if has_halves else []
    standard += ["from pathlib import Path"] if has_halves or has_stored else []
    if has_halves:
        definitions.append(halves.TABLE.format(manifest=manifest_name(name)))
    if has_stored:
        file = f'Path(__file__).with_name("{constants_name(name)}")'
        definitions.append(f"STORED = torch.load({file}, weights_only=True)")
    definitions += [f"CONSTANT_{number} = {each.expression}" for number, each in enumerate(trace.constants)]
    body = ["\n".join(definitions), *print_fsdp(trace.packings)]
    if any(node.is_check for node in trace.nodes):
        body.append(_EXPECT)
    body += [*functions.texts(), *entries, *([print_update(update)] if update else [])]

    note = "\nA size of ? depends on the data." if any(value.is_dynamic for value in trace.values) else ""
    if trace.sizes:
        note += f"\n{' and '.join(trace.sizes)} change from call to call, within the ranges that the manifest gives."
    note += halves.OF_SEVERAL_RANKS if more else ""
    docstring = (halves.DOCSTRING if has_halves else _DOCSTRING).format(
        name=name, target=target, dynamic=note, more=more
    )

    def for_rank(rank: int) -> str:
        own = [f"{key} = {texts[rank]}" for key, texts in rank_constants.items()]
        block = [CONSTANTS_BEGIN, f"FORMAT = {FORMAT}", f"RANK = {rank}", *own, CONSTANTS_END]
        head = [docstring, *map("\n".join, (standard, imports, block))]
        return "\n\n".join(filter(None, head)) + "\n\n" + "\n\n\n".join(body) + "\n"

    return tuple(map(for_rank, range(len(traces))))
