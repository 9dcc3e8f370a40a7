"""Put a rank file together."""

from collections.abc import Sequence

from flatten.folding.driver import print_step
from flatten.folding.fsdp import print_fsdp
from flatten.folding.functions import print_functions
from flatten.folding.ranks import merge_ranks
from flatten.folding.segments import cut_segments
from flatten.ir.trace import Trace
from flatten.store.rank_files import CONSTANTS_BEGIN, CONSTANTS_END, FORMAT, constants_name

_DOCSTRING = '''\
"""One rank's forward and backward of {name} on {target}, as ATen ops.

step(weights, batch, grad_loss, groups) returns (loss, grads).
weights: this rank's parameters and buffers by name. batch: the batch's tensors by name.
grad_loss: the loss's own gradient, a scalar tensor. groups: process groups by mesh axis.
grads: this rank's gradients by parameter name.
A comment gives each value's dtype and shape on rank 0, and its strides unless it is contiguous.{dynamic}
"""'''

OTHER_BRANCH = "when it was traced and is"
"""In the error that `expect` raises."""

_EXPECT = '''\
def expect(found, traced, where):
    """The model read this value in Python, so the ops that follow are right for that value alone."""
    if found != traced:
        raise RuntimeError(f"{where} reads a value that was {traced} when it was traced and is {found} now")'''


def print_rank_files(traces: Sequence[Trace], name: str, target: str) -> tuple[str, ...]:
    trace, rank_constants = merge_ranks(traces)
    functions, calls = print_functions(trace, cut_segments(trace))
    code = "\n".join(functions)
    has_stored = any(text.startswith("STORED") for text in trace.constants)

    standard = ["import math"] * bool(trace.packings or "math." in code) + ["from pathlib import Path"] * has_stored
    imports = ["import torch"] + ["import torch.distributed as dist"] * bool(trace.packings)
    definitions = ["aten = torch.ops.aten"] + ["c10d = torch.ops._c10d_functional"] * ("c10d." in code)
    if has_stored:
        definitions.append(
            f'STORED = torch.load(Path(__file__).with_name("{constants_name(name)}"), weights_only=True)'
        )
    definitions += [f"CONSTANT_{number} = {text}" for number, text in enumerate(trace.constants)]
    body = ["\n".join(definitions), *print_fsdp(trace.packings)]
    body += [*[_EXPECT] * ("expect(" in code), *functions, print_step(trace, calls)]

    is_dynamic = any("?" in value.layout for value in trace.values)
    docstring = _DOCSTRING.format(name=name, target=target, dynamic="\nA size of ? depends on the data." * is_dynamic)

    def for_rank(rank: int) -> str:
        own = [f"{key} = {texts[rank]}" for key, texts in rank_constants.items()]
        block = [CONSTANTS_BEGIN, f"FORMAT = {FORMAT}", f"RANK = {rank}", *own, CONSTANTS_END]
        head = [docstring, *map("\n".join, (standard, imports, block))]
        return "\n\n".join(filter(None, head)) + "\n\n" + "\n\n\n".join(body) + "\n"

    return tuple(map(for_rank, range(len(traces))))
