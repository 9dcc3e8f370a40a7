"""Small models for the tests of `attach`."""

import threading

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrizations import weight_norm


class Tied(nn.Module):
    """Its table is used three times, once through autocast's cast. It has dropout and running statistics."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2)) for _ in range(2))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, tokens):
        x = self.table(tokens) + self.table(tokens.flip(0))
        for block in self.blocks:
            x = x + self.blocks[0][0](block(x))
        hidden = self.norm(x).tanh()
        logits = F.linear(hidden, self.table.weight)
        return {"loss": F.cross_entropy(logits, tokens), "logits": logits, "hidden": hidden, "best": logits.argmax(1)}


def tokens(count=6):
    return torch.randint(16, (count,))


class Locked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.lock = threading.Lock()


class Stashing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        self.penalty = super().forward(x).square().mean()
        return super().forward(x)


class Choosy(nn.Module):
    """Plain pickle refuses both its backends and its parametrization."""

    def __init__(self):
        super().__init__()
        self.projection, self.backends = weight_norm(nn.Linear(4, 4)), [SDPBackend.MATH]

    def forward(self, x):
        with sdpa_kernel(self.backends):
            return F.scaled_dot_product_attention(self.projection(x), x, x)
