"""Which tensors an op reads, writes and makes, from its schema and from what it returned."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_READS_ON_THE_HOST = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")


class Operands(NamedTuple):
    """Of one call."""

    reads: list[Tensor]
    writes: list[Tensor]
    made: list[Tensor]
    """Those in new memory."""


def tensors_in(values: Any, device: torch.device) -> list[Tensor]:
    """Those that have memory on `device`."""
    tensors = (x for x in tree_leaves(values) if type(x) in (Tensor, torch.nn.Parameter))
    return [x for x in tensors if x.device == device and x.layout == torch.strided and x.numel()]


def by_name(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An argument that has its default is left out."""
    return {formal.name: value for formal, value in zip(op._schema.arguments, args, strict=False)} | kwargs


def operands_of(op: Any, arguments: dict[str, Any], results: Any, device: torch.device) -> Operands:
    """Some ops give a view or a copy as the strides allow, so it is the results' memory that tells."""
    name = op.overloadpacket.__name__
    changed = {each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write}
    reads = tensors_in([x for key, x in arguments.items() if key not in changed], device)
    writes = tensors_in([x for key, x in arguments.items() if key in changed], device)
    given = {id(x.untyped_storage()) for x in reads + writes}
    made = [x for x in tensors_in(results, device) if id(x.untyped_storage()) not in given]
    if "empty" in name or torch.Tag.inplace_view in op.tags:
        return Operands([], [], made)
    is_copy_to_the_host = any(isinstance(x, Tensor) and x.device != device for x in tree_leaves(results))
    needs_only_shapes = name.startswith("new_") or name.endswith("_like")
    if needs_only_shapes or not (made or changed or is_copy_to_the_host or name in _READS_ON_THE_HOST):
        reads = []
    return Operands(reads, writes + made, made)
