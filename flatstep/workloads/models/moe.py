"""A mixture of experts that routes each token to its top few, and its plan for expert parallelism."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from flatstep.files.presets import LlamaConfig


class Experts(nn.Module):
    """SwiGLU layers, whose weights are stacked so that they can be split over ranks."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.w1 = nn.Parameter(torch.empty(config.experts, config.dim, config.ffn_dim))
        self.w2 = nn.Parameter(torch.empty(config.experts, config.ffn_dim, config.dim))
        self.w3 = nn.Parameter(torch.empty(config.experts, config.dim, config.ffn_dim))

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """`x` has each expert's rows in turn, and `counts` says how many."""
        weights = (w.to_local() if isinstance(w, DTensor) else w for w in (self.w1, self.w2, self.w3))
        by_expert = zip(x.split(counts.tolist()), *(w.unbind() for w in weights), strict=True)
        return torch.cat([(F.silu(rows @ w1) * (rows @ w3)) @ w2 for rows, w1, w2, w3 in by_expert])


class MoE(nn.Module):
    """Sends each token to its top few experts, and mixes their answers."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.router = nn.Linear(config.dim, config.experts, bias=False)
        self.experts = Experts(config)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        shares, chosen = self.router(tokens).float().softmax(-1).topk(self.top_k)
        counts = (chosen.view(-1, 1) == torch.arange(self.router.out_features, device=x.device)).sum(0)
        order = chosen.flatten().argsort(stable=True)
        answers: Tensor = self.experts(tokens[order // self.top_k], counts)[order.argsort()]
        mixed: Tensor = (answers.view(*shares.shape, -1) * shares.to(x.dtype).unsqueeze(-1)).sum(1)
        return mixed.view_as(x)


class ExpertParallel(ParallelStyle):
    """For a module like `Experts`: each rank keeps some experts, and rows travel to them and back."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name, param in list(module.named_parameters(recurse=False)):
            split = distribute_tensor(param, device_mesh, [Shard(0)], src_data_rank=self.src_data_rank)
            module.register_parameter(name, nn.Parameter(split, param.requires_grad))
        module.forward = partial(_dispatch, module.forward, device_mesh)
        return module


def _dispatch(forward: Callable[[Tensor, Tensor], Tensor], mesh: DeviceMesh, x: Tensor, counts: Tensor) -> Tensor:
    ranks = mesh.size()
    arriving = _all_to_all(counts, None, None, mesh).view(ranks, -1)
    sent, received = counts.view(ranks, -1).sum(1).tolist(), arriving.sum(1).tolist()
    rows = _all_to_all(x, received, sent, mesh)
    # They arrive rank by rank, and the experts take them expert by expert.
    experts = torch.arange(arriving.shape[1], device=x.device).repeat(ranks)
    order = experts.repeat_interleave(arriving.flatten(), output_size=rows.shape[0]).argsort(stable=True)
    return _all_to_all(forward(rows[order], arriving.sum(0))[order.argsort()], sent, received, mesh)


def _all_to_all(x: Tensor, received: list[int] | None, sent: list[int] | None, mesh: DeviceMesh) -> Tensor:
    result: Tensor = collectives.wait_tensor(collectives.all_to_all_single(x, received, sent, mesh))
    return result
