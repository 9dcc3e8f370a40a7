"""A block's gradients reach autograd before the next block's are computed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile

import flatstep

BLOCKS = 4


def stack():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(BLOCKS)))


def step(model, autocast):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = model(torch.randn(3, 64)).square().mean()
    with profile() as events:
        loss.backward()
    model.zero_grad()
    return [event.name for event in sorted(events.events(), key=lambda event: event.time_range.start)]


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("autocast", "rewrite"), [(False, True), (True, False)], ids=["rewritten", "autocast"])
def test_ddp_reduces_between_the_blocks(group, tmp_path, optimize, autocast, rewrite):
    step(flatstep.attach(stack(), root=tmp_path), autocast)
    optimize(tmp_path, rewrite)
    model = DistributedDataParallel(flatstep.attach(stack(), root=tmp_path), bucket_cap_mb=0.001)
    names = [step(model, autocast) for _ in range(4)][-1]  # the first is eager, and the next two are checked
    assert flatstep.counts(model).flat == 3 and "_LinkBackward" in names
    order = "".join({"aten::tanh_backward": "b", "c10d::allreduce_": "r"}.get(name, "") for name in names)
    assert order.count("br") == BLOCKS, order
