"""A user's program under torchrun: it shards a model by itself, and trains it eagerly and with the loaded step."""

import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from flatten import FlatstepError, load_step, load_workload


def sharded(target):
    work, mesh = load_workload(target), init_device_mesh("cpu", (2,), mesh_dim_names=("any name",))
    if "tp" in target:
        parallelize_module(work.model, mesh, work.tp_plan)
    else:
        for module in [*work.named_blocks().values(), work.model]:
            fully_shard(module, mesh=mesh)
    return work


def train(target, loaded):
    work, rank = sharded(target), dist.get_rank() * ("fsdp" in target)

    def eager(batch, loss_scale):
        loss = work.loss(work.model, batch)
        (loss * loss_scale).backward()
        return loss

    step = load_step(target, work.model) if loaded else eager
    optimizer, generator = torch.optim.AdamW(work.model.parameters()), torch.Generator().manual_seed(rank)
    found, first = [], {name: value.clone() for name, value in work.model.state_dict().items()}
    torch.manual_seed(0)
    for number in range(5):
        for micro in range(2):
            batch = work.batch(generator)
            if (number, micro) == (2, 1) and (rank or "tp" in target):
                batch = {name: tensor[:2] for name, tensor in batch.items()}
            work.model.blocks[0].dropout.p = 0.5 if (number, micro) == (3, 0) and (rank or "tp" in target) else 0.0
            found.append(step(batch, loss_scale=1 / 3))
        optimizer.step()
        optimizer.zero_grad()
        if number == 0:
            with torch.no_grad():
                work.loss(work.model, batch)
        if number == 3:
            work.model.load_state_dict(first)
    found += [getattr(param, "_local_tensor", param) for param in work.model.parameters()]
    return [tensor.detach().numpy().tobytes() for tensor in found]


dist.init_process_group("gloo")
for target in ("cpu_fsdp2", "cpu_tp2"):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert train(target, loaded=True) == train(target, loaded=False), target
    assert sum("run eagerly" in str(each.message) for each in caught) == (2 if dist.get_rank() or "tp" in target else 1)

for model in (load_workload("cpu_fsdp2").model, sharded("cpu_tp2").model):
    with pytest.raises(FlatstepError, match=r"not the model, or the mesh.*split in dim 0 over 2 ranks"):
        load_step("cpu_fsdp2", model)

work = sharded("cpu_fsdp2")
step, batch = load_step("cpu_fsdp2", work.model), work.batch(torch.Generator())
work.model.set_requires_gradient_sync(False)
with pytest.raises(FlatstepError, match="set_requires_gradient_sync"):
    step(batch)
work.model.set_requires_gradient_sync(True)
work.model.blocks[0].dropout.p = 0.5 * dist.get_rank()
with pytest.raises(FlatstepError, match="differs from eager"):
    step(batch)
assert all(param.grad is not None for param in work.model.parameters())

work = load_workload("cpu")
step, batch = load_step("cpu", work.model), work.batch(torch.Generator().manual_seed(dist.get_rank()))
for _ in range(2):  # a script may reduce the gradients itself
    step(batch)
    for param in work.model.parameters():
        dist.all_reduce(param.grad)
wrapper = DistributedDataParallel(work.model)
with pytest.raises(FlatstepError, match="model is a DistributedDataParallel wrapper"):
    load_step("cpu", wrapper)
for each in (step, load_step("cpu", wrapper.module)):
    with pytest.raises(FlatstepError, match="no gradient would be reduced"):
        each(batch)
with wrapper.no_sync():
    step(batch)
sys.stdout.write("passed\n")
# Kept until Python ends. Otherwise a thread of gloo may free it just then, which aborts the process.
barrier = dist.barrier(async_op=True)
barrier.wait()
dist.destroy_process_group()
