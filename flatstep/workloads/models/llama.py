"""The presets' model: Llama 3, with Qwen3's norms of queries and keys or with experts if the config says so."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from flatstep.files.presets import LlamaConfig
from flatstep.workloads.models.flops import flops_per_token
from flatstep.workloads.models.moe import ExpertParallel, MoE
from flatstep.workloads.workload import Workload


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


class Attention(nn.Module):
    """Causal attention with grouped queries and RoPE."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_dim = config.head_dim
        self.wq = nn.Linear(config.dim, config.heads * self.head_dim, bias=False)
        self.wk = nn.Linear(config.dim, config.kv_heads * self.head_dim, bias=False)
        self.wv = nn.Linear(config.dim, config.kv_heads * self.head_dim, bias=False)
        self.wo = nn.Linear(config.heads * self.head_dim, config.dim, bias=False)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(self.head_dim, config.norm_eps) if config.qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, length, _ = x.shape
        # -1 heads, because under tp a rank has only its share of them
        q, k, v = (w(x).view(batch, length, -1, self.head_dim) for w in (self.wq, self.wk, self.wv))
        q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (each.transpose(1, 2) for each in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        result: Tensor = self.wo(out.transpose(1, 2).reshape(batch, length, -1))
        return result


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.dim, config.ffn_dim, bias=False)
        self.w2 = nn.Linear(config.ffn_dim, config.dim, bias=False)
        self.w3 = nn.Linear(config.dim, config.ffn_dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.w2(F.silu(self.w1(x)) * self.w3(x))
        return result


class Block(nn.Module):
    """Attention and a feed-forward layer, each behind a norm and with a residual."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.attention = Attention(config)
        self.ffn_norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.feed_forward = MoE(config) if config.experts else FeedForward(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin)
        result: Tensor = x + self.feed_forward(self.ffn_norm(x))
        return result


class Llama(nn.Module):
    """From tokens to logits."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: LlamaConfig, seq_len: int) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.dim, config.norm_eps)
        self.output = nn.Linear(config.dim, config.vocab_size, bias=False)
        if config.tied:
            self.output.weight = self.tok_embeddings.weight
        # On the CPU by name, so that the tables have values when the parameters are on the meta device.
        exponents = torch.arange(0, config.head_dim, 2, device="cpu") / config.head_dim
        angles = torch.outer(torch.arange(seq_len, device="cpu"), config.rope_base**-exponents)
        angles = torch.cat((angles, angles), dim=-1).unsqueeze(1)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tok_embeddings(tokens)
        length = tokens.shape[1]
        tables = (self.cos, self.sin) if length == len(self.cos) else (self.cos[:length], self.sin[:length])
        for layer in self.layers:
            x = layer(x, *tables)
        logits: Tensor = self.output(self.norm(x))
        return logits


def llama_workload(config: LlamaConfig, seq_len: int, batch_size: int, longest: int = 0) -> Workload:
    """Next-token prediction. A batch is `(tokens, labels)`, both of shape (batch_size, seq_len).

    The model takes any length up to `seq_len` or `longest`.
    """
    with torch.device("meta"):
        model = Llama(config, max(seq_len, longest))

    def batch(generator: torch.Generator) -> tuple[Tensor, Tensor]:
        text = torch.randint(config.vocab_size, (batch_size, seq_len + 1), generator=generator)
        return text[:, :-1].contiguous(), text[:, 1:].contiguous()

    per_token = flops_per_token(
        model,
        embedding=model.tok_embeddings.weight,
        layers=config.layers,
        heads=config.heads,
        head_dim=config.head_dim,
        seq_len=seq_len,
        top_k=config.top_k,
    )
    flops = per_token * seq_len * batch_size
    init = partial(_init, embedding_std=0.02 if config.tied else 1.0)
    ep_plan = {"layers.*.feed_forward.experts": ExpertParallel()} if config.experts else None
    return Workload(model, batch, _loss, list(model.layers), _tp_plan(config), flops, init, ep_plan=ep_plan)


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    tokens, labels = batch
    return F.cross_entropy(model(tokens).flatten(0, 1).float(), labels.flatten())


def _init(name: str, shard: Tensor, generator: torch.Generator, embedding_std: float) -> None:
    if name.endswith("norm.weight"):
        shard.fill_(1)
    else:
        shard.normal_(std=embedding_std if name.startswith("tok_embeddings") else 0.02, generator=generator)


def _tp_plan(config: LlamaConfig) -> dict[str, ParallelStyle]:
    def one_reduction(*other_inputs: None) -> ParallelStyle:
        """Sum the input's partial gradients first, and all-reduce once for all its projections."""
        layouts = (Replicate(), *other_inputs)
        return PrepareModuleInput(input_layouts=layouts, desired_input_layouts=layouts)

    plan = {
        "tok_embeddings": RowwiseParallel(input_layouts=Replicate()),
        "layers.*.attention": one_reduction(None, None),
        "layers.*.attention.w[qkv]": ColwiseParallel(),
        "layers.*.attention.wo": RowwiseParallel(),
        "output": ColwiseParallel(output_layouts=Replicate()),
    }
    if config.qk_norm:  # each rank has its own heads, so the weight's gradient is a sum over the ranks
        plan["layers.*.attention.[qk]_norm"] = SequenceParallel(sequence_dim=2, use_local_output=True)
    if not config.experts:
        plan["layers.*.feed_forward"] = one_reduction()
        plan["layers.*.feed_forward.w[13]"] = ColwiseParallel()
        plan["layers.*.feed_forward.w2"] = RowwiseParallel()
    return plan
