"""The part of a rank file that does what `fully_shard` does, with the same packing and so the same bits."""

from itertools import groupby

from flatten.folding.driver import print_prefixes
from flatten.folding.functions import stack_name
from flatten.folding.names import Names
from flatten.trace import Trace

_COLLECTIVES = '''\
def unit_shapes(*units):
    return {{unit + name: shape for unit in units for name, shape in UNITS[unit].items()}}


def padded_numels(shapes, size):
    return [-(-shape[0] // size) * math.prod(shape[1:]) for shape in shapes.values()]


def all_gather(shards, shapes, group):
    """The whole parameters, from one collective. Each rank holds a chunk of rows."""
    if not shapes:
        return {{}}
    size = group.size()
    numels = padded_numels(shapes, size)
    flat = [shards[name].view(-1) for name in shapes]
    flat = [x if x.numel() == n else torch.constant_pad_nd(x, [0, n - x.numel()]) for x, n in zip(flat, numels)]
    packed = torch.cat(flat){cast}
    gathered = packed.new_empty(size * packed.numel())
    dist.all_gather_single(gathered, packed, group)
    whole = [packed.new_empty(size, n) for n in numels]
    torch.split_with_sizes_copy(gathered.view(size, -1), numels, 1, out=whole)
    return {{name: x.resize_(shape) for x, (name, shape) in zip(whole, shapes.items())}}


def reduce_scatter(grads, shapes, group):
    """Replace whole gradients by this rank's chunk of their mean. Beyond two ranks the packing decides the bits."""
    size, rank = group.size(), group.rank()
    shapes = {{name: shape for name, shape in shapes.items() if name in grads}}
    if not shapes:
        return
    numels = padded_numels(shapes, size)
    packed = grads[next(iter(shapes))].new_empty(size, sum(numels){reduce_dtype})
    torch._chunk_cat([grads.pop(name) for name in shapes], 0, size, out=packed)
    reduced = packed.new_empty(sum(numels))
    dist.reduce_scatter_single(reduced, packed.view(-1), dist.ReduceOp.AVG, group)
    for (name, shape), chunk in zip(shapes.items(), reduced.split_with_sizes(numels)):
        chunk = chunk.view(-1, *shape[1:])
        rows = max(shape[0] - rank * len(chunk), 0)
        grads[name] = chunk if rows >= len(chunk) else chunk[:rows]'''

UNSHARD = """\
def unshard(unit, weights, shards, groups):
    weights.update(all_gather(shards, unit_shapes(unit), groups["fsdp"]))"""

RESHARD = """\
def reshard(unit, weights):
    for name in unit_shapes(unit):
        del weights[name]"""

REDUCE_GRADS = """\
def reduce_grads(unit, grads, groups):
    reduce_scatter(grads, unit_shapes(unit), groups["fsdp"])"""


def print_fsdp(trace: Trace) -> list[str]:
    mixed = trace.gather_dtype not in (None, "float32")
    collectives = _COLLECTIVES.format(
        cast=f".to(torch.{trace.gather_dtype})" if mixed else "", reduce_dtype=", dtype=torch.float32" if mixed else ""
    )
    return [_print_units(trace), collectives, UNSHARD, RESHARD, REDUCE_GRADS]


def _print_units(trace: Trace) -> str:
    def table(prefix: str) -> str:
        rows = (f'    "{name.removeprefix(prefix)}": {shape},\n' for name, shape in trace.units[prefix].items())
        return f"{{\n{''.join(rows)}}}"

    lines = ['# What fsdp gathers and reduces together, in packing order. "" is all that is in no block.']
    lines.append(f'UNITS = {{"": {table("")}}}')
    names = Names()
    for shapes, run in groupby(filter(None, trace.units), table):
        prefixes = list(run)
        name = names.new(f"{stack_name(prefixes[0])}_shapes".upper())
        clause, prefix = print_prefixes(prefixes)
        lines += [f"{name} = {shapes}", f"UNITS |= {{{prefix}: {name} {clause}}}"]
    return "\n".join(lines)
