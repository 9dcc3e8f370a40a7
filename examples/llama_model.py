"""A plain Llama that can be cut into the stages of a pipeline."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard

HEAD_WIDTH = 32


class Attention(nn.Module):
    """Causal, with rotary positions. It takes as many heads as its rank has."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.context: DeviceMesh | None = None
        """Under context parallelism, each of its ranks has a part of the positions."""

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k, mask = rotated(q, angles), rotated(k, angles), None
        if self.context:
            parts = (DTensor.from_local(each.contiguous(), self.context, [Shard(2)]) for each in (k, v))
            k, v = (each.full_tensor(grad_placements=[Partial()]) for each in parts)
            mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(self.context.get_local_rank() * q.shape[2])
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        return self.wo(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.w1, self.w3 = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.w2 = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))  # type: ignore[no-any-return]


class Block(nn.Module):
    """One layer, which is what flatstep records."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(width), Attention(width)
        self.ffn_norm, self.feed_forward = nn.RMSNorm(width), FeedForward(width)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.feed_forward(self.ffn_norm(x))  # type: ignore[no-any-return]


class Llama(nn.Module):
    """The whole model, or after `keep_stage` one stage of it."""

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
    cos, sin = angles.to(x.dtype).unbind()
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
