"""The part of a rank file that does what `fully_shard` does, with the same packing and so the same bits."""

from itertools import groupby

from flatten.folding.driver import print_prefixes
from flatten.folding.functions import stack_name
from flatten.ir.names import Names
from flatten.ir.trace import Packing

_UNIT_SHAPES = """\
def unit_shapes(*units):
    return {unit + name: shape for unit in units for name, shape in UNITS[unit].items()}"""

_PADDED_NUMELS = """\
def padded_numels(shapes, size):
    return [-(-shape[0] // size) * math.prod(shape[1:]) for shape in shapes.values()]"""

_GATHER = '''\
def gather(shards, shapes, groups):
    """The whole parameters, from one collective. Each rank holds a chunk of rows."""
    if not shapes:
        return {{}}
    size = groups["{shards}"].size()
    numels = padded_numels(shapes, size)
    flat = [shards[name].view(-1) for name in shapes]
    flat = [x if x.numel() == n else torch.constant_pad_nd(x, [0, n - x.numel()]) for x, n in zip(flat, numels)]
    packed = torch.cat(flat){cast}
    gathered = packed.new_empty(size * packed.numel())
    dist.{all_gather}(gathered, packed, groups["{shards}"])
    whole = [packed.new_empty(size, n) for n in numels]
    torch.split_with_sizes_copy(gathered.view(size, -1), numels, 1, out=whole)
    return {{name: x.resize_(shape) for x, (name, shape) in zip(whole, shapes.items())}}'''

_CAST = """\
def gather(shards, shapes, groups):
    return {{name: shards[name]{cast} for name in shapes}}"""

_REDUCE_SHARDS = '''\
def reduce(grads, shapes, groups):
    """Replace whole gradients by this rank's chunk of their mean. Beyond two ranks the packing decides the bits."""
    size, rank = groups["{shards}"].size(), groups["{shards}"].rank()
    shapes = {{name: shape for name, shape in shapes.items() if name in grads}}
    if not shapes:
        return
    numels = padded_numels(shapes, size)
    packed = grads[next(iter(shapes))].new_empty(size, sum(numels){reduce_dtype})
    torch._chunk_cat([grads.pop(name){unify} for name in shapes], 0, size, out=packed)
    reduced = packed.new_empty(sum(numels))
    dist.{reduce_scatter}(reduced, packed.view(-1), {op}, groups["{shards}"]){all_reduce}{divide}
    for (name, shape), chunk in zip(shapes.items(), reduced.split_with_sizes(numels)):
        chunk = chunk.view(-1, *shape[1:])
        rows = max(shape[0] - rank * len(chunk), 0)
        grads[name] = chunk if rows >= len(chunk) else chunk[:rows]'''

_REDUCE_WHOLE = '''\
def reduce(grads, shapes, groups):
    """Replace gradients by their mean over the batches. Beyond two ranks the packing decides the bits."""
    shapes = {{name: shape for name, shape in shapes.items() if name in grads}}
    if not shapes:
        return
    reduced = torch.cat([grads.pop(name).view(-1) for name in shapes]){widen}{divide}{all_reduce}
    for (name, shape), chunk in zip(shapes.items(), reduced.split_with_sizes([*map(math.prod, shapes.values())])):
        grads[name] = chunk.view(shape)'''

UNSHARD = """\
def unshard(unit, weights, shards, groups):
    weights.update(gather(shards, unit_shapes(unit), groups))"""

RESHARD = """\
def reshard(unit, weights):
    for name in unit_shapes(unit):
        del weights[name]"""

REDUCE_GRADS = """\
def reduce_grads(unit, grads, groups):
    reduce(grads, unit_shapes(unit), groups)"""


def print_fsdp(packings: list[Packing]) -> list[str]:
    parts = [_print_units(packing) for packing in packings]
    if any(packing.shards > 1 for packing in packings):
        parts.append(_PADDED_NUMELS)
    for packing in packings:
        gathering = [UNSHARD, RESHARD] if packing.gathers else []
        for text in (_UNIT_SHAPES, *_print_collectives(packing), *gathering, REDUCE_GRADS):
            parts.append(_for_experts(text) if packing.experts else text)
    return parts


def _for_experts(text: str) -> str:
    for name in ("unit_shapes", "unshard", "reshard", "reduce_grads", "gather", "reduce"):
        text = text.replace(f" {name}(", f" {name}_experts(").replace(f"({name}(", f"({name}_experts(")
    return text.replace("UNITS", "EXPERT_UNITS")


def _print_collectives(packing: Packing) -> list[str]:
    prefix, op = packing.axis_prefix, "dist.ReduceOp.SUM" if packing.divisor else "dist.ReduceOp.AVG"
    blanks = {
        **packing.collectives,
        "shards": f"{prefix}fsdp",
        "op": op,
        "cast": f".to(torch.{packing.cast})" if packing.cast else "",
        "reduce_dtype": ", dtype=torch.float32" if packing.cast else "",
        "unify": ".float()" if packing.has_mixed_gradients else "",
        "widen": ".float()" if packing.cast else "",
        "all_reduce": f'\n    dist.all_reduce(reduced, {op}, groups["{prefix}dp"])' if packing.replicas > 1 else "",
        "divide": f"\n    reduced.div_({packing.divisor})" if packing.divisor else "",
    }
    if packing.shards > 1:
        texts = [_GATHER, _REDUCE_SHARDS]
    else:
        texts = [_CAST, _REDUCE_WHOLE] if packing.gathers else [_REDUCE_WHOLE]
    return [text.format(**blanks) for text in texts]


def _print_units(packing: Packing) -> str:
    def table(prefix: str) -> str:
        rows = (f'    "{name.removeprefix(prefix)}": {shape},\n' for name, shape in packing.units[prefix].items())
        return f"{{\n{''.join(rows)}}}"

    if packing.experts:
        units, lines = "EXPERT_UNITS", ["# The same for this rank's experts.", "EXPERT_UNITS = {}"]
    else:
        comment = '# What is gathered and reduced together, in packing order. "" is all that is in no block.'
        units, lines = "UNITS", [comment, f'UNITS = {{"": {table("")}}}']
    names = Names()
    for shapes, run in groupby(filter(None, packing.units), table):
        prefixes = list(run)
        name = names.new(f"{stack_name(prefixes[0])}_shapes".upper())
        clause, prefix = print_prefixes(prefixes)
        lines += [f"{name} = {shapes}", f"{units} |= {{{prefix}: {name} {clause}}}"]
    return "\n".join(lines)
