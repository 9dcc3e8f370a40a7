"""A GPT of the kind that small training scripts use. Its default sizes are those of nanoGPT's CPU configuration.

flatstep loop --target cpu --model examples/gpt_model.py:build --llm none
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatten import Workload

BATCH_SIZE = 12


class Attention(nn.Module):
    """Causal self-attention, with one Linear for the queries, keys and values."""

    def __init__(self, width: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width, bias=bias)
        self.out = nn.Linear(width, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (part.view(batch, length, self.heads, -1).transpose(1, 2) for part in self.qkv(x).split(width, dim=2))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout if self.training else 0, is_causal=True)
        y: Tensor = self.out(mixed.transpose(1, 2).contiguous().view(batch, length, width))
        return y


class Block(nn.Module):
    """Attention and then an MLP, each after a LayerNorm and beside a residual."""

    def __init__(self, width: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention = Attention(width, heads, dropout, bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, 4 * width, bias=bias)
        self.gelu = nn.GELU()
        self.down = nn.Linear(4 * width, width, bias=bias)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        y: Tensor = x + self.dropout(self.down(self.gelu(self.up(self.mlp_norm(x)))))
        return y


class GPT(nn.Module):
    """A decoder with learnt positions, whose head shares its weight with the token embedding."""

    def __init__(
        self,
        *,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        block_size: int = 64,
        vocabulary: int = 65,
        dropout: float = 0.0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(block_size, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout, bias) for _ in range(layers))
        self.norm = nn.LayerNorm(width, bias=bias)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.tokens.weight = self.head.weight
        for name, param in self.named_parameters():
            if param.dim() == 2:
                feeds_residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(param, std=0.02 / math.sqrt(2 * layers) if feeds_residual else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(param)

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The logits and the loss. A target of -1 is ignored."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.dropout(self.tokens(tokens) + self.positions(positions))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        return logits, F.cross_entropy(logits.view(-1, logits.shape[-1]), targets.view(-1), ignore_index=-1)


def build() -> Workload:
    return _workload(GPT())


def with_dropout_and_bias() -> Workload:
    return _workload(GPT(dropout=0.1, bias=True))


def _workload(model: GPT) -> Workload:
    def batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
        shape = (BATCH_SIZE, model.positions.num_embeddings + 1)
        text = torch.randint(model.tokens.num_embeddings, shape, generator=generator)
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()

    return Workload(model=model, batch=batch, loss=lambda model, batch: model(*batch)[1])
