"""What torchtitan 0.5.0 lacks to train without a GPU. Import this before the rest of it."""

import itertools
from pkgutil import resolve_name
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.attention.varlen
from torch.nn.attention.flex_attention import flex_attention
from torchtitan.tools import utils

import tests.flex_on_a_cpu  # noqa: F401

aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")

utils.device_type = "cpu"
utils.get_local_device = lambda: torch.device("cpu")
utils.device_module = SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), lambda *_: None),
    current_device=lambda: 0,
    device_count=lambda: 1,
    memory_stats=lambda _: {},
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
)


def compile_for_a_cpu(function, **options):
    if function is flex_attention:
        options = {"backend": "aot_eager", "fullgraph": True}
    return torch.compile(function, **options)


# Only now, since that package reads the device when it is imported.
resolve_name("torchtitan.distributed.local_compile:LocalCompileConfig")._compile = staticmethod(compile_for_a_cpu)


def documents(offsets):
    return [slice(start, end) for start, end in itertools.pairwise(offsets.tolist()) if end > start]


def heads_first(rows, *tensors):
    return [tensor[rows].transpose(0, 1)[None] for tensor in tensors]


@torch.library.register_kernel("torch_attn::_varlen_attn", "cpu")
def attention(q, k, v, cu_q, cu_k, max_q, max_k, is_causal=False, scale=None, window_size=None, *_):
    assert list(window_size) == [-1, 0] and torch.equal(cu_q, cu_k), "only causal self-attention"
    out, sums = torch.zeros_like(q), torch.zeros(q.shape[1], q.shape[0])
    for rows in documents(cu_q):
        part, own = aten._scaled_dot_product_flash_attention_for_cpu(*heads_first(rows, q, k, v), 0, True, scale=scale)
        out[rows], sums[:, rows] = part[0].transpose(0, 1), own[0]
    return out, sums, torch.zeros(2, dtype=torch.uint64)


@torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu")
def attention_backward(grad, q, k, v, out, sums, cu_q, cu_k, max_q, max_k, is_causal, rng_state, scale=None, *_):
    grads = tuple(map(torch.zeros_like, (q, k, v)))
    for rows in documents(cu_q):
        given = *heads_first(rows, grad, q, k, v, out), sums[None, :, rows], 0, True
        parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(*given, scale=scale)
        for whole, part in zip(grads, parts, strict=True):
            whole[rows] = part[0].transpose(0, 1)
    return grads


@torch.library.register_kernel("aten::mm.dtype", "cpu", lib=library)
def wide_product(a, b, out_dtype):
    return a.to(out_dtype) @ b.to(out_dtype)


@torch.library.register_kernel("aten::addmm.dtype_out", "cpu", lib=library)
def add_wide_product(c, a, b, out_dtype, *, beta=1, alpha=1, out):
    return torch.addmm(c, a.to(out_dtype), b.to(out_dtype), beta=beta, alpha=alpha, out=out)


def uneven_all_to_all(outputs, inputs, group):
    """gloo's own takes only parts of one size."""
    sent, received = ([x.numel() for x in each] for each in (inputs, outputs))
    flat = inputs[0].new_empty(sum(received))
    dist.all_to_all_single(flat, torch.cat([x.reshape(-1) for x in inputs]), received, sent, group=group)
    for output, part in zip(outputs, flat.split(received), strict=True):
        output.copy_(part.view_as(output))


dist.all_to_all = uneven_all_to_all
