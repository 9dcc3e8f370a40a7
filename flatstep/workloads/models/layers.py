"""Workloads of a single layer, for comparing recipes: a grouped matmul, and a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatstep.workloads.models.grouped import ALIGNMENT, grouped_mm
from flatstep.workloads.workload import Workload

_TOP_K = 2


class GroupedMatmul(nn.Module):
    """Its input is a parameter too, so that backward has both products."""

    ends: Tensor

    def __init__(self, m: int, k: int, n: int, groups: int, recipe: str) -> None:
        super().__init__()
        self.recipe = recipe
        self.x, self.w = nn.Parameter(torch.empty(m, k)), nn.Parameter(torch.empty(groups, n, k))
        ends = [m // ALIGNMENT * (group + 1) // groups * ALIGNMENT for group in range(groups)]
        self.register_buffer("ends", torch.tensor(ends, dtype=torch.int32, device="cpu"))

    def forward(self) -> Tensor:
        return grouped_mm(self.x, self.w, self.ends, self.recipe)


class MoELayer(nn.Module):
    """A norm, a router and SwiGLU experts, whose matmuls follow a recipe."""

    def __init__(self, dim: int, ffn_dim: int, experts: int, recipe: str) -> None:
        super().__init__()
        self.recipe, self.top_k = recipe, min(_TOP_K, experts)
        self.norm = nn.RMSNorm(dim)  # its weight makes backward reach the layer's input, as it does in a model
        self.router = nn.Linear(dim, experts, bias=False)
        self.w1, self.w3 = (nn.Parameter(torch.empty(experts, ffn_dim, dim)) for _ in range(2))
        self.w2 = nn.Parameter(torch.empty(experts, dim, ffn_dim))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        shares, chosen = self.router(x).float().softmax(-1).topk(self.top_k)
        places, ends, length = _lay_out(chosen.flatten(), len(self.w1))
        rows = x.new_zeros(length, x.shape[1]).index_put((places,), x.repeat_interleave(self.top_k, 0))
        gate, up = (grouped_mm(rows, w, ends, self.recipe) for w in (self.w1, self.w3))
        answers = grouped_mm(F.silu(gate) * up, self.w2, ends, self.recipe)[places]
        mixed: Tensor = (answers.view(*shares.shape, -1) * shares.to(x.dtype).unsqueeze(-1)).sum(1)
        return mixed


def _lay_out(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, int]:
    """Each choice's row, where each expert's rows end, and their number. Zeros pad the groups, and none is empty."""
    length = (len(chosen) // ALIGNMENT + experts + 1) * ALIGNMENT
    is_chosen = chosen.unsqueeze(1) == torch.arange(experts, device=chosen.device)
    sizes = (is_chosen.sum(0) // ALIGNMENT + 1) * ALIGNMENT
    starts = sizes.cumsum(0) - sizes
    places = ((is_chosen.cumsum(0) - 1 + starts) * is_chosen).sum(1)
    return places, torch.cat([starts[1:], starts.new_full((1,), length)]).int(), length


def layer_workload(name: str, shape: tuple[int, int, int, int], recipe: str) -> Workload:
    """The loss is a product with random numbers from the batch, which so are the output's gradient."""
    m, k, n, groups = shape
    with torch.device("meta"):
        model = GroupedMatmul(*shape, recipe) if name == "grouped_mm" else MoELayer(k, n, groups, recipe)
    is_moe = isinstance(model, MoELayer)

    def batch(generator: torch.Generator) -> list[Tensor]:
        return [torch.randn(m, width, generator=generator) for width in ((k, k) if is_moe else (n,))]

    def loss(model: Any, batch: list[Tensor]) -> Tensor:
        total: Tensor = (model(*batch[:-1]) * batch[-1]).sum(dtype=torch.float32)
        return total

    def init(name: str, shard: Tensor, generator: torch.Generator) -> None:
        std = 1 if name == "x" else shard.shape[-1] ** -0.5
        shard.fill_(1) if name == "norm.weight" else shard.normal_(0, std, generator=generator)

    per_row = k * (3 * n * min(_TOP_K, groups) + groups) if is_moe else k * n
    return Workload(model, batch, loss, flops=6 * m * per_row, init=init)
