"""Workloads whose blocks have much in common, and yet print differently."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from tests.workloads import regression

WIDTH = 12


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.2)
        self.gate, self.up, self.down = nn.Linear(WIDTH, 20), nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH)

    def forward(self, x):
        normed = self.norm(x)
        return self.dropout(self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Block(nn.Module):
    """The first one makes a bias that all use, every second one rolls, and each has a scale of its own."""

    def __init__(self, number):
        super().__init__()
        self.table = nn.Parameter(torch.ones(WIDTH)) if number == 0 else None
        self.shift, self.scale = number % 2, 1 - number / 8
        self.first, self.second = FeedForward(), FeedForward()

    def forward(self, x, bias):
        bias = bias if self.table is None else self.table.tanh()
        x = x + self.first(x + bias) * self.scale
        return x + self.second(x.roll(1, 0) if self.shift else x), bias


class Net(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        self.embed, self.head = nn.Linear(5, WIDTH), nn.Linear(WIDTH, 2)
        self.blocks = nn.ModuleList(map(Block, range(layers)))

    def forward(self, x):
        x, bias = self.embed(x), None
        for block in self.blocks:
            x, bias = block(x, bias)
        return self.head(x)


class CallsTwice(Net):
    """One module runs before the blocks and after them, and a block runs again."""

    def __init__(self):
        super().__init__()
        self.outer = FeedForward()

    def forward(self, x):
        x, bias = self.outer(self.embed(x)), None
        for block in (*self.blocks, self.blocks[1]):
            x, bias = block(x, bias)
        return self.head(self.outer(x))


def net(batch_size=6):
    styles = {"gate": ColwiseParallel, "up": ColwiseParallel, "down": RowwiseParallel}
    return regression(Net(), batch_size, tp_plan={f"blocks.*.*.{name}": style() for name, style in styles.items()})


def calls_twice():
    return regression(CallsTwice())
