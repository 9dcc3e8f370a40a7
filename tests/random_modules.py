"""Random small modules made of ordinary ops. `seq_len` is the seed, since that setting reaches `build`."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from flatten import Workload


class Layer(nn.Module):
    """Each step takes two earlier values of shape (batch, rows, dim), and makes another."""

    def __init__(self, recipe, rows, dim):
        super().__init__()
        self.recipe = recipe
        self.linear, self.norm = nn.Linear(dim, dim), nn.LayerNorm(dim)
        self.batch_norm, self.conv = nn.BatchNorm1d(rows), nn.Conv1d(rows, rows, 3, padding=1)
        self.gain = nn.Parameter(torch.randn(rows, 1))
        self.table = torch.linspace(-1, 1, dim)

    def forward(self, x):
        values = [x]
        for step, first, second in self.recipe:
            values.append(STEPS[step](self, values[first], values[second]))
        return x + sum(values[1:]).tanh()


STEPS = [
    lambda m, a, b: m.linear(a),
    lambda m, a, b: m.norm(a) * b,
    lambda m, a, b: m.batch_norm(a),
    lambda m, a, b: m.conv(a),
    lambda m, a, b: a * m.gain - b,
    lambda m, a, b: a * m.table.to(a.dtype),
    lambda m, a, b: F.gelu(a) + F.silu(b),
    lambda m, a, b: F.dropout(a, 0.25),
    lambda m, a, b: (a + 1).relu_().clone().mul_(b),
    lambda m, a, b: a / (b.square().mean(-1, keepdim=True) + 1).sqrt(),
    lambda m, a, b: (a @ b.transpose(1, 2)).softmax(-1) @ a,
    lambda m, a, b: F.scaled_dot_product_attention(a[None], b[None], b[None], is_causal=True)[0],
    lambda m, a, b: a.masked_fill(m.table > 0.5, -float("inf")).softmax(-1),
    lambda m, a, b: torch.cat([a[..., 2:], -b[..., :2]], -1),
    lambda m, a, b: a.transpose(1, 2).reshape(a.shape),
    lambda m, a, b: a.flip(1).cumsum(-1) * b.detach(),
    lambda m, a, b: torch.where(a > b, a, b * -0.0),
    lambda m, a, b: a.gather(-1, b.argsort(-1)),
    lambda m, a, b: a[:, :1].expand_as(b) + b.amax(0),
    lambda m, a, b: torch.stack(a.unbind(1)[::-1], 1).double().sin().to(a.dtype),
    lambda m, a, b: F.pad(a, (1, 0))[..., :-1].clamp(-0.5, 0.5),
]


def build(seq_len):
    chance = random.Random(seq_len)
    rows, dim = chance.randint(2, 7), chance.choice([3, 8, 13, 33])
    recipe = [(chance.randrange(len(STEPS)), chance.randint(0, n), chance.randint(0, n)) for n in range(9)]
    model = nn.Sequential(nn.Linear(4, dim), *(Layer(recipe, rows, dim) for _ in range(chance.randint(2, 3))))
    return Workload(model, lambda g: torch.randn(3, rows, 4, generator=g), lambda m, x: m(x).square().mean())
