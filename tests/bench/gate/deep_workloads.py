"""A workload with a loop over layers, for the checks that a costly step gets."""

import torch
import torch.nn.functional as F
from torch import nn

from flatten import Workload


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + F.dropout(self.down(F.silu(self.up(x))), 0.1)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)
        self.blocks = nn.ModuleList(Block() for _ in range(6))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)  # the logits


def deep():
    def batch(generator, T=12):
        return dict(zip(("tokens", "labels"), torch.randint(50, (2, 2, T), generator=generator).clone(), strict=True))

    def loss(model, batch):
        return F.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())

    torch.manual_seed(0)
    return Workload(Deep(), batch, loss, sizes={"T": (4, 40)})
