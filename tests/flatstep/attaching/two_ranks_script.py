"""On two ranks: train small parallel models with and without the line, and print how each rank has fared.

two_ranks_script.py CASE... Each case is a model, or something that happens to rank 1 alone.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import sys
import warnings
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

import flatstep
from flatstep.training.attaching import block_mesh
from flatstep.training.runtime.trust import Trust

STEPS, WIDTH = 12, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)
        self.scale = 1.0

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x)))) * self.scale


class Guarded(Block):
    def forward(self, x):
        return super().forward(x * 0.5 if (x > 1e3).any() else x)


class Copied(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.clone(), group=ctx.group)
        return grad, None


class Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
        dist.all_to_all_single(swapped := torch.empty_like(x), x)
        dist.broadcast(first := x.clone(), 0)
        dist.all_reduce(top := x.amax(), dist.ReduceOp.MAX, async_op=True).wait()
        return torch.cat(parts, -1) + (swapped.mean() + first.mean()) / top

    @staticmethod
    def backward(ctx, grad):
        dist.reduce_scatter(own := grad.new_empty(*grad.shape[:-1], 8), [x.contiguous() for x in grad.chunk(2, -1)])
        return own


class OwnCollectives(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group, self.half_of = group, nn.Linear(WIDTH, 8)

    def forward(self, x):
        return x + Gathered.apply(self.half_of(Copied.apply(x, self.group)).tanh()) * (1 + self.group.rank())


class Numbered(OwnCollectives):
    def forward(self, x, number):
        return super().forward(x + number)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        return x + F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1))[:, 0]


def split(kind, mesh, stays_spread=False):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), kind(), kind(), nn.Tanh())
    plan = {
        "norm": tp.SequenceParallel(),
        "up": tp.ColwiseParallel(input_layouts=Shard(1)),
        "down": tp.RowwiseParallel(output_layouts=Shard(1), use_local_output=not stays_spread),
    }
    for block in model[1:3]:
        tp.parallelize_module(block, mesh, plan)
    if stays_spread:
        ends = {"input_layouts": Shard(1), "desired_input_layouts": Shard(1), "use_local_output": False}
        tp.parallelize_module(model[1], mesh, tp.PrepareModuleInput(**ends))
        model[3].register_forward_pre_hook(lambda _, x: x[0].redistribute(placements=[Replicate()]).to_local())
    return nn.Sequential(model[0], nn.Sequential(*model[1:3]), model[3])


def build(case, mesh):
    if case == "own_collectives":
        torch.manual_seed(dist.get_rank())
        return nn.Sequential(OwnCollectives(mesh.get_group()), OwnCollectives(mesh.get_group())), case
    if case == "own_number":
        return Numbered(mesh.get_group()), case
    if case == "under_ddp":
        return nn.parallel.DistributedDataParallel(nn.Sequential(OwnCollectives(mesh.get_group()))), case
    if "context" in case:
        return nn.Sequential(Attending(), Attending()), "context_parallel"
    name = case if case in ("dtensors", "guarded", "autocast") else "guarded" if case == "failed_branch" else "block"
    return split(Guarded if name == "guarded" else Block, mesh, case == "dtensors"), name


def train(case, mesh, is_attached):
    torch.manual_seed(0)
    (model, name), is_second = build(case, mesh), dist.get_rank() == 1
    root = f"{case}_root" if is_second and case in ("no_file", "other_file", "wrong_file") else "."
    if is_attached and not (is_second and case == "not_attached"):
        flatstep.attach(model, name=name, root=root)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for step in range(STEPS):
        happens = case if is_second and step == 6 else None
        x = torch.randn(2, 4, WIDTH) * (1e5 if happens == "failed_branch" else 1)
        with contextlib.ExitStack() as stack:
            if "context" in case:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if case == "left_context" and step == 6:
                x = x[:, :2].contiguous()
            elif "context" in case:
                stack.enter_context(context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]))
            if happens == "changed_value":
                stack.enter_context(mock.patch.object(model[1][0], "scale", 0.5))
            if happens == "new_hook":
                stack.enter_context(model[1][1].up.register_forward_hook(lambda *given: given[2] * 2))
            if happens == "other_settings":
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if is_second and case == "no_room":
                stack.enter_context(mock.patch.object(Trust, "has_room", lambda _: False))
            if happens == "death":
                model[1][1].register_forward_pre_hook(lambda *_: os._exit(0))
            with torch.autocast("cpu", enabled=case == "autocast"):
                numbers = [dist.get_rank() if not happens else 0] if case == "own_number" else []
                loss = model(x, *numbers).square().mean()
            with torch.autocast("cpu", enabled=happens == "unusual_backward"):
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    parts = (x.to_local() if isinstance(x, DTensor) else x for x in (*model.parameters(), torch.get_rng_state()))
    return hashlib.sha256(b"".join(x.detach().numpy().tobytes() for x in parts)).hexdigest(), flatstep.counts(model)


early = flatstep.attach(nn.Linear(2, 2), root="early") if "ordinary" in sys.argv else None
dist.init_process_group("gloo")
if "not_attached" in sys.argv:
    block_mesh._PATIENCE_S = 1
if early:
    for _ in range(2):
        early(torch.randn(3, 2)).sum().backward()
mesh, report = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), {}
for case in sys.argv[1:]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, counts = train(case, mesh, is_attached=True)
    said = [str(each.message) for each in caught if str(each.message).startswith("flatstep")]
    own = dataclasses.asdict(counts) | {"is_equal": found == train(case, mesh, is_attached=False)[0], "said": said}
    dist.all_gather_object(ranks := [None, None], own)
    report[case] = ranks
if dist.get_rank() == 0:
    print("report", json.dumps(report))
barrier = dist.barrier(async_op=True)  # it is kept, or a thread of gloo may free it while Python ends
barrier.wait()
dist.destroy_process_group()
