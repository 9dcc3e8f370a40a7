"""Workloads whose generators almost never bring the inputs that a wrong patch needs."""

import torch
import torch.nn.functional as F
from torch import nn

from flatten import Workload


def tokens():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(32000, 4), nn.Linear(4, 8))

    def batch(generator):
        return torch.randint(32000, (2,), generator=generator), torch.randint(8, (2,), generator=generator)

    return Workload(model, batch, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(3 * torch.randn(32, 6))
        self.router, self.head = nn.Linear(6, 3, bias=False), nn.Linear(6, 4)
        self.experts = nn.Parameter(torch.randn(3, 6))

    def forward(self, x, mask):
        x = x + self.position
        shares, chosen = self.router(x).softmax(-1).topk(1)
        mixed = x * shares * F.embedding(chosen[..., 0], self.experts)
        return self.head((mixed * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1))


def routed():
    """Its labels are ignored at -1, as nanoGPT's are, and its loss refuses weights outside 0 to 1."""

    def batch(generator):
        return {
            "x": torch.randn(4, 32, 6, generator=generator),
            "mask": torch.arange(32) < torch.randint(8, 32, (4, 1), generator=generator),
            "labels": torch.randint(4, (4,), generator=generator),
            "shares": torch.rand(4, generator=generator),
        }

    def loss(model, batch):
        extra = F.binary_cross_entropy(batch["shares"], torch.ones(4))
        return F.cross_entropy(model(batch["x"], batch["mask"]), batch["labels"], ignore_index=-1) + extra

    torch.manual_seed(0)
    return Workload(Routed(), batch, loss)
