"""A tiny workload in the form of `benchmarks/real_workloads.py`."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))

    def forward(self, features, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(features).mean(1), labels)}


def classifier():
    def batch(n):
        generator = torch.Generator().manual_seed(n)
        features = torch.randn(4, 9 + n % 3, 8, generator=generator)
        return {"features": features, "labels": torch.randint(3, (4,), generator=generator)}

    return Classifier(), batch
