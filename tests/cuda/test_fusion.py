"""What becomes of several ops together: one kernel where that is possible, and ATen's bytes always."""

import random
import re
from unittest import mock

import pytest
import torch

from agent.compiler.backend import Times
from agent.compiler.cuda import numerics
from agent.compiler.cuda.backend import Cuda
from tests.cuda.marks import DTYPES
from tests.random_programs import HEAD, random_program

ROW_CALLS = [
    "_softmax.default({x}, -1, False)",
    "_log_softmax.default({x}, -1, False)",
    "sum.dim_IntList({x}, [-1], True)",
    "gelu.default({x})",
    "sigmoid_backward.default({x}, {y})",
]


def file(arguments, *lines):
    return f"{HEAD}def f({arguments}):\n" + "".join(f"    {line}\n" for line in lines)


def calls_of(source):
    return re.findall(r"= ([\w.]+)\(", source[source.index("def f(") :])


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))])
def test_random_graphs_keep_their_bytes(card, seed):
    torch.manual_seed(seed)
    dtype, lengths = [torch.bfloat16, torch.float32, torch.float16][seed % 3], (3, 8, 17, 40, 64, 136)
    source, inputs = random_program(random.Random(seed), dtype, lengths, ROW_CALLS)
    assert "fused_" in card.fuse(source, inputs, before=["clean_up"] if seed % 2 else [])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rope_and_its_backward_are_a_kernel_each(card, dtype):
    source = file(
        "q, grad, cos, sin",
        "x = aten.transpose.int(q, 1, 2)",
        "low, high = aten.split.Tensor(x, 8, -1)",
        "minus = aten.neg.default(high)",
        "turned = aten.cat.default([minus, low], -1)",
        "a = aten.mul.Tensor(x, cos)",
        "b = aten.mul.Tensor(turned, sin)",
        "y = aten.add.Tensor(a, b)",
        "c = aten.mul.Tensor(grad, sin)",
        "first, second = aten.split.Tensor(c, 8, -1)",
        "d = aten.neg.default(first)",
        "e = aten.slice_backward.default(d, [2, 3, 5, 16], 3, 8, 16, 1)",
        "g = aten.slice_backward.default(second, [2, 3, 5, 16], 3, 0, 8, 1)",
        "h = aten.add.Tensor(g, e)",
        "i = aten.mul.Tensor(grad, cos)",
        "dx = aten.add.Tensor(h, i)",
        "return [y, dx]",
    )
    inputs = [torch.randn(shape, dtype=dtype) for shape in [(2, 5, 3, 16), (2, 3, 5, 16), (5, 16), (5, 16)]]
    assert calls_of(card.fuse(source, inputs)) == ["fused_neg_cat_mul_add", "fused_mul_neg_slice_backward_add"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_norm_takes_in_its_residual_and_leaves_the_weights_gradient_to_aten(card, dtype):
    source = file(
        "x, branch, scale, grad, skip",
        "total = aten.add.Tensor(x, branch)",
        "y, rstd = aten._fused_rms_norm.default(total, [256], scale, 1e-05)",
        "z = aten.mm.default(y, grad)",
        "dy = aten.t.default(grad)",
        "dz = aten.mm.default(z, dy)",
        "dx, dw = aten._fused_rms_norm_backward.default(dz, total, [256], rstd, scale, [True, True])",
        "both = aten.add.Tensor(dx, skip)",
        "return [both, dw]",
    )
    inputs = [torch.randn(shape, dtype=dtype) / 4 for shape in [(6, 256), (6, 256), (256,), (256, 8), (6, 256)]]
    calls = [name for name in calls_of(card.fuse(source, inputs)) if "norm" in name]
    assert sorted(calls) == ["aten._fused_rms_norm_backward", "fused_add_rms_norm", "fused_rms_norm_backward_add"]


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (
            "({self} * sigmoid({self}))",
            r"[\d,]+ of the 4,096 elements of its result 1 have other bits .* being \S+ for",
        ),
        ("nonsense({self})", r'it does not compile. .*identifier "nonsense" is undefined'),
    ],
    ids=["other bits", "no build"],
)
def test_a_wrong_formula_costs_only_its_own_op_and_a_note_says_why(card, formula, reason):
    source = file(
        "x",
        "a = aten.mul.Tensor(x, x)",
        "b = aten.neg.default(a)",
        "c = aten.silu.default(b)",
        "d = aten.mul.Tensor(c, x)",
        "return [d]",
    )
    x = torch.randn(4096, device=card.device)
    with mock.patch.dict(numerics.FORMULAS, silu=formula):
        fused = card.rewrite(source, lambda module: module.f(x), "fuse_kernels")
    assert calls_of(fused) == ["fused_mul_neg", "aten.silu.default", "fused_mul"]
    assert re.match(f"Dropped fused_silu for c in f: {reason}", card.refused[-1]), card.refused


def test_a_kernel_that_gains_too_little_is_dropped_with_its_times(card):
    source = file("x, y", "a = aten.silu.default(x)", "b = aten.tanh.default(y)", "return [a, b]")
    x, times = torch.randn(64, device=card.device), iter([Times(50e-6, 49e-6, 1.03), Times(50e-6, 20e-6, 1.03)])
    with mock.patch.object(Cuda, "is_worthwhile", lambda *_: next(times)):
        fused = card.rewrite(source, lambda module: module.f(x, -x), "fuse_kernels")
    assert calls_of(fused) == ["aten.silu.default", "fused_tanh"]
    assert card.refused == [
        "Dropped fused_silu for a in f: it gains too little, at 49 microseconds against ATen's 50",
        "Kept fused_tanh for b in f, at 20 microseconds against ATen's 50",
    ]
