"""Small models whose batches change in size."""

import torch
import torch.nn.functional as F
from torch import nn

import flatstep

POSITIONS = 50


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2).flatten(2)
        return x + F.dropout(self.down(F.silu(self.up(x))), 0.1, self.training)


class Masked(nn.Module):
    """Like transformers, it builds a mask only if there is padding. It has a limited number of positions."""

    def __init__(self):
        super().__init__()
        self.table, self.positions = nn.Embedding(32, 16), nn.Embedding(POSITIONS, 16)
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(2)), nn.Linear(16, 32)

    def forward(self, tokens, mask):
        length = tokens.shape[1]
        x = self.table(tokens) + self.positions(torch.arange(length))
        seen = None if mask.all() else mask[:, None, None].bool() & torch.ones(length, length, dtype=torch.bool).tril()
        for block in self.blocks:
            x = block(x, seen)
        return self.head(x[:, :-1]) * 2 + x[:, -1:, :1].mean()


def masked_batch(rows, length, is_padded=True, generator=None):
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = int(not is_padded)
    return torch.randint(32, (rows, length), generator=generator), mask


def masked_loss(model, batch):
    return F.cross_entropy(model(*batch).flatten(0, 1), batch[0][:, 1:].flatten())


def build():
    return flatstep.Workload(
        Masked(), lambda generator: masked_batch(3, 20, True, generator), masked_loss, sizes={"B": (1, 6), "T": (4, 40)}
    )


def by_keyword():
    def batch(generator, N=9):
        return torch.randn(4, 3, N, generator=generator)

    return flatstep.Workload(nn.Conv1d(3, 2, 3), batch, lambda model, x: model(x).square().mean(), sizes={"N": (3, 30)})


class Strided(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(3, 4, 3, stride=2, padding=1), nn.ReLU(), nn.Conv1d(4, 4, 3, stride=2), nn.Flatten())


class Patches(nn.Linear):
    def __init__(self):
        super().__init__(12, 4)

    def forward(self, x):
        return super().forward(x.view(len(x), -1, 12)).tanh().sum(1)


class Recurrent(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        state = x[..., 0]
        for step in range(1, x.shape[-1]):
            state = super().forward(state).tanh() + x[..., step]
        return state


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x):
        return {"sum": super().forward(x).square().sum(), "count": len(x)}


class TrueIsPadding(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x, padding):
        return super().forward(x.masked_fill(padding[..., None], 0) if padding.any() else x * 2)


class OddAt27(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.Linear(3, 3))

    def forward(self, x):
        return super().forward(x) * (2 if x.shape[1] == 27 else 1)


def odd_at_27():
    def batch(generator):
        return torch.randn(2, 12, 3, generator=generator)

    return flatstep.Workload(OddAt27(), batch, lambda model, x: model(x).square().mean(), sizes={"T": (4, 40)})
