"""A block's gradients reach autograd before the next block's are computed."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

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


def in_a_hook(model, loss):
    found = []
    handle = model[-1][0].weight.register_hook(
        lambda _: found.append(torch.autograd.grad(loss, model[0][0].weight, retain_graph=True))
    )
    loss.backward(retain_graph=True)
    handle.remove()
    return found


def on_two_threads(model, loss):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda _: torch.autograd.grad(loss, [*model.parameters()], retain_graph=True), range(40)))


@pytest.mark.parametrize("passes", [in_a_hook, on_two_threads])
def test_two_passes_through_one_call_at_once(three_commands, passes):
    def train(prepare):
        model = prepare(stack())
        for _ in range(4):
            model(torch.randn(3, 64)).square().mean().backward()
        return model, passes(model, model(torch.randn(3, 64)).square().mean())

    assert three_commands(train).flat == 5


def test_a_pass_that_fails_between_two_blocks_leaves_nothing_behind(tmp_path, optimize):
    step(flatstep.attach(stack(), root=tmp_path), autocast=False)
    optimize(tmp_path)
    model = flatstep.attach(stack(), root=tmp_path)
    for _ in range(2):
        step(model, autocast=False)
    output = model(torch.randn(3, 64))
    call = weakref.ref(output.grad_fn.call)
    torch.autograd.graph.get_gradient_edge(model[2][0].weight).node.register_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.square().mean().backward()
    del output
    gc.collect()
    assert call() is None
