"""What flatstep cannot see into, and models that keep their gradients in a way of their own."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from flatstep import FlatstepError


def with_other_bits(graph, _inputs):
    """A backend whose results no trace of the plain function has."""
    return lambda *inputs: [each * 1.0009765625 for each in graph(*inputs)]


gated = torch.compile(lambda a, b, scale=1.0: F.dropout(F.silu(a)) * b * scale, backend=with_other_bits, fullgraph=True)


def clamping(limit):
    return torch.compile(lambda x, weight, low: (x * weight).clamp(low, limit), backend=with_other_bits)


clamps = [clamping(0.1), clamping(0.5)]


def times(factor):
    return torch.compile(lambda x: x * factor, backend="eager")


twins = [times(torch.ones(1)), times(torch.zeros(1))]


calling = torch.compile(lambda function, x: function(x), backend="eager")
outsider = nn.Parameter(torch.zeros(8))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = nn.Parameter(torch.rand(8)), nn.Buffer(torch.rand(8))

    @torch.compile(backend=with_other_bits)
    def forward(self, x):
        return x * self.weight + self.shift, x.detach().sign()


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.a, self.b, self.norm, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), Norm(), middle

    def forward(self, x):
        return self.middle(self, self.a(x), self.b(x))


def training(model, accumulate=1, argument=lambda x: x):
    def train(prepare):
        net = prepare(model())
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for call in range(1, 13):
            net(argument(torch.randn(4, 8))).float().square().mean().backward()
            if call % accumulate == 0 and call < 12:
                for param in (param for param in net.parameters() if param.grad is not None):
                    param.data -= param.grad * 0.1
                optimizer.zero_grad()
        return (net,)

    return train


@pytest.mark.slow
@pytest.mark.parametrize(
    "middle",
    [
        lambda net, a, b: gated(a, b.detach(), scale=0.5) + torch.mul(*net.norm(b)),
        lambda net, a, b: checkpoint(lambda *x: gated(*x).tanh(), a, b, use_reentrant=False),
        lambda net, a, b: clamps[0](a, net.norm.weight, -torch.inf) + clamps[1](b, net.a.bias, -1.0),
    ],
    ids=["a function and a method", "checkpointed", "two closures"],
)
def test_a_compiled_function_keeps_its_own_bits(three_commands, tmp_path, middle):
    assert three_commands(training(lambda: Net(middle)), rewrite=True).flat == 12
    assert "flatstep.compiled" in next(tmp_path.glob("targets/cpu/optimized_models/*rank0.py")).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("backend", [with_other_bits, pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_a_compiled_function_passes_the_gate(through_the_gate, backend):
    compiled = torch.compile(lambda a, b: F.dropout(a.bfloat16()) * b.bfloat16().softmax(-1), backend=backend)
    train = training(lambda: Net(lambda _, a, b: compiled(a, b)))
    assert through_the_gate(train).flat == 12


def backward_inside(_, a, b):
    (leaf := a.detach().requires_grad_()).sum().backward()
    return b * leaf.grad


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (backward_inside, "calls backward inside the step"),
        (lambda _, a, b: calling(lambda x: x + outsider, a) + b, "requires a gradient, and is not passed"),
        (lambda _, a, b, own={"n": 1, "text": "x"}: calling(lambda x: x + own["n"], a) + b, "a container of data"),
        (lambda _, a, b: twins[0](a) + twins[1](b), "cannot be told from another"),
        (lambda _, a, b: torch.compile(F.dropout, backend="eager")(a) + b, "is compiled during the step"),
        (lambda _, a, b, f=torch.compile(lambda x: x.t(), backend="eager"): f(a).t() + b, "a view of an argument"),  # noqa: B008
        (lambda _, a, b, f=torch.compile(lambda x, y: x + len(y), backend="eager"): f(a, {1}), "takes a set"),  # noqa: B008
    ],
)
def test_what_cannot_be_kept_whole_is_refused_with_its_line(outcome, optimize, tmp_path, middle, words):
    outcome(training(lambda: Net(middle)), tmp_path)
    with pytest.raises(FlatstepError, match=rf"test_opaque_calls.py, line \d+ .*{words}"):
        optimize(tmp_path)


class AddsToGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        if get_proxy_mode():
            raise RuntimeError("A traced backward pass cannot add to `.grad`.")
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors[0], ctx.weight
        own = x.float().t() @ grad.float()
        if (running := weight.grad) is not None:
            weight.grad, own = None, running.mul_(0.75).add_(own)
        return None, own


class Wide(nn.Module):
    """Its weight is in bfloat16, and that one's gradient in float32."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8).bfloat16())
        self.weight.grad_dtype = torch.float32

    def forward(self, x):
        return AddsToGrad.apply(x.bfloat16(), self.weight)


@pytest.mark.parametrize(("accumulate", "flat"), [(1, 12), (3, 4)])
def test_a_model_that_adds_to_grad_is_flat_only_while_there_is_none(three_commands, recwarn, accumulate, flat):
    assert three_commands(training(Wide, accumulate)).flat == flat


def test_a_gradient_that_arrives_between_forward_and_backward_is_added_to(three_commands, recwarn):
    def train(prepare):
        net = prepare(Wide())
        for calls in (1, 1, 1, 1, 1, 2):
            net.zero_grad()
            for loss in [net(torch.randn(4, 8)).float().square().mean() for _ in range(calls)]:
                loss.backward()
        return (net,)

    counts = three_commands(train)
    assert (counts.flat, counts.eager) == (6, 1)


@dataclass(frozen=True, slots=True)
class Slotted:
    x: torch.Tensor
    scale: int


class TakesSlots(nn.Linear):
    def forward(self, given):
        return super().forward(given.x) * given.scale


def test_an_argument_may_be_a_dataclass_with_slots(three_commands):
    assert three_commands(training(lambda: TakesSlots(8, 8), argument=lambda x: Slotted(x, 2))).flat == 12


def test_a_call_that_is_captured_into_a_cuda_graph_is_eager(three_commands, outcome, tmp_path, monkeypatch):
    train = training(lambda: nn.Linear(8, 8))
    assert three_commands(train).flat == 12
    monkeypatch.setattr("flatstep.training.attaching.conditions.is_capturing", lambda: True)
    with pytest.warns(UserWarning, match="captured into a CUDA graph"):
        assert outcome(train, tmp_path)[1].eager == 12


def test_a_fake_process_group_has_no_other_ranks(three_commands):
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        assert three_commands(training(lambda: nn.Linear(8, 8))).flat == 12
    finally:
        dist.destroy_process_group()
