"""A user's program under torchrun, whose ranks meet different sizes. At one of them the model takes another path."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from flatten import load_step, load_workload


def train(is_loaded):
    work = load_workload("cpu_fsdp2")
    for module in [*work.model, work.model]:
        fully_shard(module)
    step = load_step("cpu_fsdp2", work.model) if is_loaded else lambda x: work.loss(work.model, x).backward()
    torch.manual_seed(dist.get_rank())
    for lengths in [(12, 12), (12, 9), (12, 27), (5, 27), (12, 12), (7, 9)]:
        step(torch.randn(2, lengths[dist.get_rank()], 3))
    return [param.grad.to_local() for param in work.model.parameters()]


dist.init_process_group("gloo")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert all(map(torch.equal, train(True), train(False)))
assert any("At T=27" in str(each.message) for each in caught) == (dist.get_rank() == 1)
print("passed", flush=True)
# Kept until Python ends. Otherwise a thread of gloo may free it just then, which aborts the process.
barrier = dist.barrier(async_op=True)
barrier.wait()
dist.destroy_process_group()
