"""Trace the collectives of `torch.distributed`, which write to their arguments, as functional ones and copies.

A rank file then has one kind of collective, with a wait that rewrites can move.
"""

from typing import Any

import torch
import torch.distributed as dist

from flatstep.errors import FlatstepError
from flatstep.workloads.source_lines import current_line

_REDUCTIONS = {int(getattr(dist.ReduceOp, name)): name.lower() for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX")}
_c10d = torch.ops._c10d_functional


def make_functionally(op: Any, args: Any) -> Any:
    """What `op` would return. Its work is done by then."""
    name = op.__name__.partition(".")[0]
    place = next(at for at, each in enumerate(op._schema.arguments) if each.name == "process_group")
    group = dist.ProcessGroup.unbox(args[place])
    (out, *given), more, size, axis = args[:place], args[place + 1 :], group.size(), group.group_name
    match name, out:
        case "allreduce_", [tensor]:
            _fill([tensor], _c10d.all_reduce(tensor, _reduction(more[0]), axis))
        case "broadcast_", [tensor]:
            _fill([tensor], _c10d.broadcast(tensor, more[0], axis))
        case "_allgather_base_", _:
            _fill([out], _c10d.all_gather_into_tensor(given[0], size, axis))
        case "allgather_", [parts]:
            _fill(parts, _c10d.all_gather_into_tensor(given[0][0].reshape(-1), size, axis))
        case "_reduce_scatter_base_", _:
            _fill([out], _c10d.reduce_scatter_tensor(given[0], _reduction(more[0]), size, axis))
        case "reduce_scatter_", [tensor]:
            _fill([tensor], _c10d.reduce_scatter_tensor(_joined(given[0][0]), _reduction(more[0]), size, axis))
        case "alltoall_base_", _:
            counts = (list(each) or [len(x) // size] * size for each, x in zip(more, (out, given[0]), strict=False))
            _fill([out], _c10d.all_to_all_single(given[0], *counts, axis))
        case "alltoall_", _:
            counts = ([x.numel() for x in each] for each in (out, given[0]))
            _fill(out, _c10d.all_to_all_single(_joined(given[0]), *counts, axis))
        case _:
            raise FlatstepError(f"{current_line()} calls c10d's {name.strip('_')}, which a rank file cannot hold.")
    done = torch._C._distributed_c10d.FakeWork().boxed()
    return (out, done) if len(op._schema.returns) > 1 else done


def _joined(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _fill(parts: list[torch.Tensor], started: torch.Tensor) -> None:
    result = _c10d.wait_tensor(started)
    pieces = result.view(-1).split([part.numel() for part in parts]) if len(parts) > 1 else [result]
    for part, piece in zip(parts, pieces, strict=True):
        part.copy_(piece.view(part.shape))


def _reduction(op: Any) -> str:
    if op.op() not in _REDUCTIONS:
        raise FlatstepError(f"{current_line()} makes a kind of reduction that a rank file cannot hold.")
    return _REDUCTIONS[op.op()]
