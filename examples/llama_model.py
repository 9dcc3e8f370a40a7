"""A plain Llama that can be cut into the stages of a pipeline."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HEAD_WIDTH = 32


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = F.scaled_dot_product_attention(rotated(q, angles), rotated(k, angles), v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w1, self.w3 = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.w2 = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))  # type: ignore[no-any-return]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width), Attention(width)
        self.ffn_norm, self.feed_forward = nn.RMSNorm(width), FeedForward(width)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.feed_forward(self.ffn_norm(x))  # type: ignore[no-any-return]


class Llama(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.embedding: nn.Module = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleDict({str(number): Block(width) for number in range(layers)})
        self.norm: nn.Module = nn.RMSNorm(width)
        self.head: nn.Module = nn.Linear(width, vocabulary, bias=False)
        turns = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, HEAD_WIDTH // 2)).repeat(1, 2)
        self.angles: Tensor = nn.Buffer(torch.stack([turns.cos(), turns.sin()]), persistent=False)

    def keep_stage(self, stage: int, stages: int) -> None:
        each = len(self.layers) // stages
        self.layers = nn.ModuleDict({name: x for name, x in self.layers.items() if int(name) // each == stage})
        if stage > 0:
            self.embedding = nn.Identity()
        if stage < stages - 1:
            self.norm, self.head = nn.Identity(), nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.embedding(x)
        for layer in self.layers.values():
            x = layer(x, self.angles)
        return self.head(self.norm(x))  # type: ignore[no-any-return]


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles.to(x.dtype)
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
