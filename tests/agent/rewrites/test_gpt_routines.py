"""What a GPT's step has beside matmuls and attention: LayerNorm, GELU, softmax, dropout and bfloat16."""

import re
import shutil
from pathlib import Path

import pytest
import torch

from agent.compiler.cpu import native_ops
from flatten.kit.library import cpu_info
from tests.native_calls import HEAD, function_of, left_to_aten, skip_unless_orders_are_known

aten = torch.ops.aten
F32, BF16 = torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def skip_where_onednn_has_variants():
    """With wider vectors or bf16 instructions, oneDNN has a GELU and a product that the kit lacks."""
    skip_unless_orders_are_known()
    if flags := {"avx512f", "avx_ne_convert"} & set(cpu_info("flags").split()):
        pytest.skip(
            f"the bits are equal, but with {' and '.join(sorted(flags))} oneDNN has routines that the kit lacks"
        )


def layer_norm_calls(rows, size, dtype, has_weight, has_bias, wants_input=True):
    x, grad = torch.randn(2, 2, rows, size).to(dtype)
    weight, bias = ([torch.randn(size).to(dtype)] if wanted else [] for wanted in (has_weight, has_bias))
    affine = ", ".join("{}" if each else "None" for each in (weight, bias))
    _, mean, rstd = aten.native_layer_norm(x, [size], None, None, 1e-5)
    mask = [wants_input, has_weight, has_bias]
    backward = f"aten.native_layer_norm_backward.default({{}}, {{}}, [{size}], {{}}, {{}}, {affine}, {mask})"
    return [
        (f"aten.native_layer_norm.default({{}}, [{size}], {affine}, 1e-05)", [x, *weight, *bias], 3),
        (backward, [grad, x, mean, rstd, *weight, *bias], mask),
    ]


def gelu_calls(size, dtype, form):
    x, grad = (3 * torch.randn(2, size)).to(dtype)
    return [
        (f"aten.gelu.default({{}}, approximate='{form}')", [x], 1),
        (f"aten.gelu_backward.default({{}}, {{}}, approximate='{form}')", [grad, x], 1),
    ]


def test_layer_norms_pass_their_probes(rewrite, threads):
    calls = [
        *layer_norm_calls(9, 128, F32, True, False),
        *layer_norm_calls(3, 1000, F32, True, True),
        *layer_norm_calls(17, 8, F32, False, False),
        *layer_norm_calls(5, 40, F32, True, True, wants_input=False),
        *layer_norm_calls(17, 128, BF16, True, True),
        *layer_norm_calls(100, 21, BF16, True, False),
        *layer_norm_calls(5, 555, BF16, False, False),
    ]
    if torch.__version__ >= "2.13":
        calls += [*layer_norm_calls(7, 5, F32, True, True), *layer_norm_calls(11, 141, F32, True, False)]
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_unless_orders_are_known()
    assert not left_to_aten(rewritten)


@pytest.mark.parametrize("onednn", [True, False])
def test_gelus_pass_their_probes(rewrite, threads, onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    sizes = [(77, F32), (40_003, F32), (8192, BF16)]
    calls = [call for each in sizes for call in gelu_calls(*each, "none" if onednn else "tanh")]
    calls += [] if onednn else gelu_calls(20_011, F32, "none")
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_where_onednn_has_variants()
    assert not left_to_aten(rewritten)


def test_softmaxes_pass_their_probes(rewrite, threads):
    calls = []
    for size in (5, 64, 77):
        x, grad = torch.randn(2, 3, 50, size)
        x[0, 0], x[1, :, 2:] = -torch.inf, -torch.inf
        calls.append(("aten._softmax.default({}, 2, False)", [x], 1))
        calls.append(("aten._safe_softmax.default({}, -1)", [x], 1))
        calls.append(("aten._softmax_backward_data.default({}, {}, -1, torch.float32)", [grad, grad.softmax(-1)], 1))
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_unless_orders_are_known()
    assert not left_to_aten(rewritten)


def test_bf16_products_pass_their_probes(rewrite, threads):
    def matrix(rows, columns, is_transposed):
        return (torch.randn(columns, rows).T if is_transposed else torch.randn(rows, columns)).to(BF16)

    calls = []
    for k, a_is_transposed, b_is_transposed in [(23, 0, 0), (40, 1, 0), (64, 0, 1), (149, 0, 1), (9, 1, 1)]:
        a, b = matrix(70, k, a_is_transposed), matrix(k, 61, b_is_transposed)
        calls.append(("aten.mm.default({}, {})", [a, b], 1))
        if not a_is_transposed:
            calls.append(("aten.addmm.default({}, {}, {})", [torch.randn(61).to(BF16), a, b], 1))
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_where_onednn_has_variants()
    assert not left_to_aten(rewritten)


def test_a_wrong_order_that_rounding_to_bf16_mostly_hides_is_left_to_aten(rewrite, threads, monkeypatch):
    def in_one_chain(op, results, layouts, kit_header):
        return ["bf16_matmul(64, 64, 8, {$x0, 8, 1}, {$x1, 64, 1}, nullptr, $y0_0, Bf16Order::CHAIN);"]

    monkeypatch.setattr(native_ops, "candidates", in_one_chain)
    a, b = torch.ones(64, 8, dtype=BF16), torch.ones(8, 64, dtype=BF16)
    a[:, 0], a[:, 4] = 2**30, -(2**30)
    source, inputs = function_of([("aten.mm.default({}, {})", [torch.ones_like(a), b], 1)])
    rewritten = rewrite(source, inputs, "native_driver")
    if (a @ b)[0, 0] == 3:
        pytest.skip("the bits are equal, since on this machine ATen adds in one chain too")
    assert rewritten == source


def test_a_sum_of_float32_and_bf16_is_fused(rewrite):
    calls = [("aten.add.Tensor({}, {})", [torch.randn(5, 7), torch.randn(5, 7).to(BF16)], 1)]
    assert not left_to_aten(rewrite(*function_of(calls), "fuse_pointwise"))


def dropout(x, y):
    return (
        f"    {y}_empty = aten.empty_like.default({x})\n"
        f"    {y}_draw = aten.bernoulli_.float({y}_empty, 0.9); del {y}_empty\n"
        f"    {y}_mask = aten.div_.Scalar({y}_draw, 0.9); del {y}_draw\n"
        f"    {y} = aten.mul.Tensor({x}, {y}_mask)\n"
    )


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_dropouts_draws_move_ahead_of_their_bundle_and_never_past_another_draw(rewrite, threads, dtype):
    source = (
        f"{HEAD}def f(x):\n    torch.manual_seed(1)\n    a = aten.mul.Tensor(x, x)\n{dropout('a', 'b')}"
        f"    c = aten.add.Tensor(b, x)\n{dropout('c', 'd')}"
        f"    noise = aten.rand_like.default(d)\n{dropout('noise', 'e')}"
        "    return [b_mask, d, e]\n"
    )
    rewritten = rewrite(source, [torch.randn(33, 9).to(dtype).T], "direct_calls", "fuse_pointwise", "native_driver")
    calls = re.findall(r"(\w+)(?:\.default)?\(", rewritten.partition("manual_seed(1)")[2])
    draw = ["empty_strided", "bernoulli_"]
    assert calls[:-1] == [*draw, *draw, "f_native", "rand_like", *draw] and calls[-1].startswith("fused_div_mul")


def test_the_kit_draws_a_large_mask(rewrite):
    source = f"{HEAD}def f(x):\n    torch.manual_seed(1)\n{dropout('x', 'y')}    return [y, torch.rand(3)]\n"
    rewritten = rewrite(source, [torch.randn(70, 99)], "direct_calls", "fuse_pointwise", "native_driver")
    assert "y_draw = draw_mask(y_empty, 0.9)" in rewritten


def test_beside_an_older_kit_only_its_own_routines_are_used(rewrite, threads, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[2] / "released/4c265d1.tar.gz", tmp_path / "released")
    for suffix in ("py", "h"):
        shutil.copy(
            tmp_path / f"released/targets/cpu/optimized_models/model_kit.{suffix}", tmp_path / f"m_kit.{suffix}"
        )
    newer = [
        *layer_norm_calls(9, 16, F32, True, True),
        *gelu_calls(64, F32, "none"),
        ("aten._safe_softmax.default({}, -1)", [torch.randn(4, 8)], 1),
        ("aten.mm.default({}, {})", list(torch.randn(2, 64, 64).to(BF16)), 1),
    ]
    older = [("aten.mm.default({}, {})", list(torch.randn(2, 16, 16)), 1)]
    rewritten = rewrite(*function_of(newer + older), "fuse_pointwise", "native_driver")
    skip_unless_orders_are_known()
    assert len(left_to_aten(rewritten)) == len(newer)
