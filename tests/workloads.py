"""Small workloads, as a user would write them for `--model workloads.py:function`."""

import random
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from torch.utils.checkpoint import checkpoint

from flatten import Workload


class Block(nn.Module):
    def __init__(self, dim, hidden, dropout):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))
        self.up, self.down = nn.Linear(dim, hidden), nn.Linear(hidden, dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, shared):
        return x + self.dropout(self.down(F.gelu(self.up(x * self.gain + shared)))) * shared


class Stack(nn.Module):
    def __init__(self, dim=12, hidden=20, layers=3, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Linear(5, dim), nn.Linear(dim, 2)
        self.blocks = nn.ModuleList(Block(dim, hidden, dropout) for _ in range(layers))

    def forward(self, x):
        x = self.embed(x)
        shared = x.tanh()
        for block in self.blocks:
            x = block(x, shared)
        return self.head(x)


def regression(model, batch_size=6, loss=None, **more):
    def batch(generator):
        return {key: torch.randn(batch_size, width, generator=generator) for key, width in (("x", 5), ("y", 2))}

    return Workload(model, batch, loss or (lambda model, batch: F.mse_loss(model(batch["x"]), batch["y"])), **more)


def stack(batch_size=6):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return regression(Stack(), batch_size, tp_plan=plan)


def deep_stack():
    return regression(Stack(layers=30))


def odd_sizes():
    """No size divides by 3 or 4, and the head has fewer rows than there are ranks."""
    return regression(Stack(dim=37, hidden=101))


def stateful():
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), Stack(dropout=0.2))
    model[3].embed = nn.Linear(8, 12)
    return regression(model)


def tied_frozen_and_unused():
    model = Stack()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.embed.requires_grad_(False)
    model.unused = nn.Linear(3, 3)
    return regression(model)


class Constants(nn.Module):
    def __init__(self):
        super().__init__()
        self.inf = nn.Linear(5, 40)
        self.a, self.b = nn.Parameter(torch.randn(6, 2)), nn.Parameter(torch.randn(6, 2))
        self.table = torch.linspace(0, 1, 40)

    def forward(self, x):
        scores = (self.inf(x) * self.table * torch.tensor([1 + n / 8 for n in range(40)])).masked_fill(
            self.table > 0.9, -float("inf")
        )
        return scores.softmax(-1)[:, :2] * torch.tensor([0.5, -0.0]) + (self.a + self.b)


def constants():
    return regression(Constants())


def autocast():
    def loss(model, batch):
        with torch.autocast(batch["x"].device.type, torch.bfloat16):
            return F.mse_loss(model(batch["x"]) + model(batch["x"] * 2), batch["y"])

    return regression(Stack(), loss=loss)


def convolutions():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 3)).to(memory_format=torch.channels_last)
    return Workload(model, lambda g: torch.randn(2, 3, 8, 8, generator=g), lambda model, x: model(x).square().mean())


def lstm():
    model = nn.LSTM(4, 6, num_layers=2)
    return Workload(model, lambda g: torch.randn(5, 2, 4, generator=g), lambda model, x: model(x)[0].square().mean())


class TiedGPT(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.parts = nn.ModuleDict({"wte": nn.Embedding(11, 8), "wpe": nn.Embedding(4, 8), "h": layers})
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.parts.wte.weight

    def forward(self, tokens):
        x = self.parts.wte(tokens) + self.parts.wpe(torch.arange(4))
        for layer in self.parts.h:
            x = layer(x)
        return self.head(x)


def tied_gpt():
    return Workload(TiedGPT(), lambda g: torch.randint(11, (4,), generator=g), lambda m, x: F.cross_entropy(m(x), x))


def steady_branch():
    def loss(model, batch):
        scale = 2.0 if (batch["x"].abs() < 100).all() else 3.0
        return F.mse_loss(model(batch["x"]), batch["y"]) * scale

    return regression(Stack(), loss=loss)


def unsteady_branch():
    def loss(model, batch):
        out = model(batch["x"]).sum()
        for value in batch["y"].flatten():
            out = out * 2 if value > 0 else out + 1
        return out

    return regression(Stack(), loss=loss)


def selects_by_mask():
    def loss(model, batch):
        wanted = batch["x"].repeat(9, 1)[:, 0] + torch.linspace(-2, 2, 54) > 0
        return F.mse_loss(model(batch["x"].repeat(9, 1))[wanted], batch["y"].repeat(9, 1)[wanted])

    return regression(Stack(), loss=loss)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 5)
        self.register_buffer("average", torch.ones(5))

    def forward(self, x):
        y = self.linear(x) * self.average  # backward needs the old value
        self.average = 0.9 * self.average + y.detach().mean(0)
        return y + self.average


def assigns_buffers():
    return regression(nn.Sequential(*(Averaging() for _ in range(3)), Stack()))


def grows_a_buffer():
    def loss(model, batch):
        model.seen = torch.cat([model.seen, batch["y"]])
        return model(batch["x"]).sum()

    model = Stack()
    model.register_buffer("seen", torch.zeros(1, 2))
    return regression(model, loss=loss)


def counts_its_batches():
    return regression(nn.Sequential(nn.BatchNorm1d(5, momentum=None), Stack()))


def dropout():
    return regression(Stack(dropout=0.3))


def checkpoints_itself(reentrant=False):
    def loss(model, batch):
        return checkpoint(model, batch["x"].exp() * model.head.bias[0], use_reentrant=reentrant).square().mean()

    return regression(Stack(dropout=0.3), loss=loss)


def reentrant():
    return checkpoints_itself(reentrant=True)


def own_generator():
    generator = torch.Generator()
    return regression(Stack(), loss=lambda model, batch: (model(batch["x"]) * torch.rand(2, generator=generator)).sum())


def unused_draw():
    def loss(model, batch):
        torch.rand(3)
        return model(batch["x"]).sum()

    return regression(Stack(dropout=0.3), loss=loss)


class ComplexRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(5, 8)
        self.register_buffer("turns", torch.polar(torch.ones(6, 4), torch.randn(6, 4)), persistent=False)

    def forward(self, x):
        pairs = torch.view_as_complex(self.linear(x).float().view(6, 4, 2))
        return torch.view_as_real(pairs * self.turns).flatten(1).to(x.dtype)[:, 1:3]


def complex_rope():
    return regression(ComplexRope())


def uneven_vocabulary():
    layers = [nn.Linear(8, 8) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(13, 8), *layers, nn.Linear(8, 13, bias=False))
    model[3].weight = model[0].weight
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "3": ColwiseParallel(output_layouts=Replicate())}
    return Workload(
        model, lambda g: torch.randint(13, (9,), generator=g), lambda m, x: F.cross_entropy(m(x), x), tp_plan=plan
    )


def normed_heads():
    """Each of two tp ranks norms its own half. The last norm is used twice."""
    twice = nn.RMSNorm(8)
    model = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(4), nn.Linear(8, 8), twice, nn.Tanh(), twice)
    plan = {
        "0": ColwiseParallel(),
        "1": SequenceParallel(sequence_dim=0, use_local_output=True),
        "2": RowwiseParallel(),
    }
    return Workload(model, lambda g: torch.randn(6, 8, generator=g), lambda m, x: m(x).square().mean(), [], plan)


def no_sharding_rule():
    """DTensor has no rule of its own for softplus."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Softplus(), nn.Linear(8, 8))
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    return Workload(model, lambda g: torch.randn(6, 8, generator=g), lambda m, x: m(x).square().mean(), [], plan)


def unties():
    workload = uneven_vocabulary()
    del workload.tp_plan["0"]
    return workload


def reads_an_item():
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).sum() * batch["y"].max().item())


def reads_a_list():
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).sum() * batch["y"].tolist()[0][0])


def counts_nonzeros():
    def loss(model, batch):
        return model(batch["x"]).sum() / len((batch["x"].repeat(40, 40).flatten().cumsum(0).sin() > 0).nonzero())

    return regression(Stack(), loss=loss)


def keeps_state_in_python():
    calls = []

    def loss(model, batch):
        calls.append(1)
        return model(batch["x"]).sum() * len(calls)

    return regression(Stack(), loss=loss)


def not_repeatable():
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).sum() * (1 + time.time_ns() % 999_983))


def draws_in_python():
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).sum() * (2 if random.random() < 1e-9 else 1))


def outside_parameter():
    temperature = nn.Parameter(torch.ones(()))
    return regression(Stack(), loss=lambda model, batch: (model(batch["x"]) / temperature).sum())


def partly_on_meta():
    with torch.device("meta"):
        model = Stack()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        model.register_buffer("table", torch.empty(3))
    model.head = nn.Linear(12, 2)
    nn.init.constant_(model.head.bias, 7)
    return regression(model, init=lambda name, shard, generator: shard.normal_(std=0.3, generator=generator))


def writes_to_its_batch():
    """And, once checkpointed, to its running statistics twice."""
    model = nn.Sequential(nn.Linear(5, 2), *(nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()) for _ in range(2)))
    return regression(model, loss=lambda model, batch: F.mse_loss(model(batch["x"].div_(3)), batch["y"]))


def not_finite():
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).sum() / 0)


def all_zero():
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]).sum() * 0)


def ranks_differ():
    def loss(model, batch):
        out = model(batch["x"])
        return (out.sin() if dist.get_rank() else out.cos()).sum()

    return regression(Stack(), loss=loss)


def vector_loss():
    return regression(Stack(), loss=lambda model, batch: model(batch["x"]))


def raises():
    raise ValueError("no such checkpoint")


def no_workload():
    return Stack()


def fails_at_three(batch_size=6):
    assert batch_size != 3, "three is a crowd"
    return stack(batch_size)


def breaks_its_graph():
    def loss(model, batch):
        y = model(batch["x"])
        torch._dynamo.graph_break()
        return y.sum() * random.random() ** 0

    return regression(nn.Linear(5, 1, bias=False), loss=loss)


def few_tokens():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    return Workload(
        model,
        lambda generator: torch.randint(9, (2, 8), generator=generator),
        lambda model, ids: model(ids).square().mean(),
    )
