"""Flatten a workload into the ops that a GPU runs, on fake tensors and with no GPU.

Fake CUDA tensors abort a CPU build of torch, and pick other kernels in a CUDA build that sees no card. So the
tensors here say `cpu`, and the few choices that torch makes by device are made as for CUDA: the fused RMSNorm,
flash attention, the fused dropout, and autocast's list of float32 ops.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from flatstep.files.model_names import default_settings
from flatstep.files.settings import Settings
from flatstep.files.target import Target
from flatstep.workloads import batches, sharding
from flatstep.workloads.materialize import materialize
from flatten.folding.file import print_rank_files
from flatten.ir.trace import Trace
from flatten.jobs.tracer import Tracer

aten = torch.ops.aten
CPU = torch.device("cpu")
_IN_FLOAT32 = (torch.pow, torch.Tensor.pow, torch.rsqrt, F.layer_norm, F.softmax, F.log_softmax, F.cross_entropy)
_ATTENTION = F.scaled_dot_product_attention


def _attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    if q.dtype == torch.float32:  # the op that a GPU takes instead stays with ATen all the same
        return _ATTENTION(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    assert attn_mask is None
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]


def _dropout(x, p=0.5, training=True, inplace=False):
    return torch.native_dropout(x, p, True)[0] if training and p else x


class _AutocastAsOnCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _IN_FLOAT32 and torch.is_autocast_enabled("cpu"):
            args = pytree.tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, args)
        return func(*args, **(kwargs or {}))


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shape, weight, eps):
        with torch._C._AutoDispatchBelowAutograd():
            y, rstd = aten._fused_rms_norm.default(x, shape, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        ctx.shape = shape
        return y

    @staticmethod
    def backward(ctx, grad):
        x, rstd, weight = ctx.saved_tensors
        wanted = [ctx.needs_input_grad[0], ctx.needs_input_grad[2]]
        grad_x, grad_weight = aten._fused_rms_norm_backward.default(grad, x, ctx.shape, rstd, weight, wanted)
        return grad_x, None, grad_weight, None


@contextmanager
def ops_of_a_gpu():
    def rms_norm(x, shape, weight=None, eps=None):
        return _FusedRmsNorm.apply(x, list(shape), weight, eps)

    def would_decompose(func, arguments, original):
        return func is not aten._fused_rms_norm.default and original(func, arguments)

    proxies = torch.fx.experimental.proxy_tensor
    decides = partial(would_decompose, original=proxies.autograd_would_have_decomposed)
    with (
        mock.patch.multiple(F, rms_norm=rms_norm, scaled_dot_product_attention=_attention, dropout=_dropout),
        mock.patch.object(proxies, "autograd_would_have_decomposed", decides),
        _AutocastAsOnCuda(),
    ):
        yield


class Fakes(FakeTensorMode):
    """torch's own fake kernels would take the two norms apart."""

    def dispatch(self, func, types, args=(), kwargs=None):
        if func is aten._fused_rms_norm.default:
            x = args[0]
            with self:
                return x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        if func is aten._fused_rms_norm_backward.default:
            with self:
                return [x.new_empty(x.shape) if wanted else None for x, wanted in zip(args[1::3], args[5], strict=True)]
        return super().dispatch(func, types, args, kwargs or {})


@contextmanager
def alone_in_a_group():
    """For a target of several ranks. This process is rank 0, and collectives do nothing."""
    import_module("torch.testing._internal.distributed.fake_pg")
    import_module("torch.distributed._tools.fake_collectives")
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


class Flattened:
    """Rank 0's file of a workload, and inputs for it."""

    def __init__(self, model, mode="weightless", target="h100-sm90", **flags):
        parsed = Target.parse(target)
        settings = {"model": model, **default_settings(model), **flags}
        settings["mixed_precision"] = settings.get("mixed_precision", False) and parsed.fsdp > 1
        job = {"target": str(replace(parsed, hardware="cpu")), "settings": Settings(**settings).model_dump()}
        with (
            mock.patch.object(dist, "get_rank", lambda *_: 0),
            mock.patch("flatten.jobs.setup.fix_conditions"),
            mock.patch("flatten.tracing.stand_ins._Fakes", Fakes),
        ):
            tracer = Tracer(**job, model=model, dry_run=parsed.world_size > 1)
            with ops_of_a_gpu():
                self.trace = Trace.model_validate(tracer.trace(mode))
        self.source = print_rank_files([self.trace], "m", target)[0]
        self._workload, self._loss_dtype = tracer.setup.workload, getattr(torch, tracer.facts()["loss_dtype"])
        self._batch = batches.tensors(self._workload.batch(torch.Generator().manual_seed(1)))
        self._groups, self._shards = tracer.setup.mesh.groups, parsed.fsdp

    def on_values(self):
        """The `call` that `Card.rewrite` takes."""
        materialize(self._workload, CPU)
        return self._call(Tensor.detach)

    def on_fakes(self):
        return self._call(lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype))

    def _call(self, convert):
        model = self._workload.model
        shards = {name: sharding.local(x).chunk(self._shards)[0] for name, x in model.named_parameters()}
        given = shards | dict(model.named_buffers()), self._batch

        def call(module):
            weights, batch = pytree.tree_map(convert, given)
            return module.step(weights, batch, torch.full((), 0.3, dtype=self._loss_dtype), self._groups)

        return call
