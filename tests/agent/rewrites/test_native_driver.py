import random

import pytest
import torch

from agent.compiler.cpu import native_ops
from agent.compiler.cpu.buffers import Life, plan_buffers
from tests.native_calls import HEAD, function_of, left_to_aten, skip_unless_orders_are_known

pytestmark = pytest.mark.slow

FLASH = "aten._scaled_dot_product_flash_attention_for_cpu"


def test_sums_and_activations_of_odd_sizes_pass_their_probes(rewrite, threads):
    chance, calls = random.Random(threads), []
    for _ in range(12):
        shape = [chance.choice([2, 3, 7, 8, 33, 64, 70, 300]) for _ in range(2)] + [chance.choice([5, 32, 45])]
        dims = chance.choice([[2], [0, 1], [1], [1, 2]])
        calls.append((f"aten.sum.dim_IntList({{}}, {dims}, True)", [torch.randn(shape)], 1))
    calls.append(("aten.sum.dim_IntList({}, [0])", [torch.randn(5000, 40)], 1))
    for size in (5, 77, 40_003):
        calls.append(("aten.silu.default({})", [torch.randn(size)], 1))
        calls.append(("aten.silu_backward.default({}, {})", [torch.randn(size), torch.randn(size)], 1))
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_unless_orders_are_known()
    assert not left_to_aten(rewritten)


def test_products_of_odd_sizes_and_strides_pass_their_probes(rewrite, threads):
    chance, calls = random.Random(threads), []

    def matrix(*shape):
        return torch.randn(shape) if chance.random() < 0.5 else torch.randn(*shape[:-2], *shape[:-3:-1]).mT

    for _ in range(10):
        m, n, k = (chance.choice([2, 7, 16, 50, 64, 130, 420]) for _ in range(3))
        calls.append(("aten.mm.default({}, {})", [matrix(m, k), matrix(k, n)], 1))
        calls.append(("aten.addmm.default({}, {}, {})", [torch.randn(n), matrix(m, k), matrix(k, n)], 1))
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_unless_orders_are_known()
    assert not left_to_aten(rewritten)


def test_convolutions_of_one_pixel_are_products(rewrite, threads):
    calls, rest = [], "[1, 1], [0, 0], [1, 1], False, [0, 0], 1"
    for channels, side, wanted in ((64, 10, [True, True, False]), (200, 5, [False, True, False])):
        x, weight = torch.randn(3, channels, side, side), torch.randn(48, channels, 1, 1)
        calls.append((f"aten.convolution.default({{}}, {{}}, None, {rest})", [x, weight], 1))
        call = f"aten.convolution_backward.default({'{}, ' * 3}[0], {rest}, {wanted})"
        calls.append((call, [torch.randn(3, 48, side, side), x, weight], wanted))
    calls.append((f"aten.convolution.default({{}}, {{}}, None, {rest})", [x, torch.randn(8, 200, 3, 3)], 1))
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_unless_orders_are_known()
    if threads > 1:
        pytest.skip("the bits are equal, but on several threads ATen leaves these to oneDNN")
    assert len(left_to_aten(rewritten)) == 1


@pytest.mark.parametrize("shape", [(4, 64, 10, 10), (3, 21, 5, 5), (2, 40, 7), (16, 32, 40)])
def test_batch_norm_has_atens_results_and_running_statistics(rewrite, threads, shape):
    source = HEAD + (
        "def f(x, weight, bias, mean, var):\n"
        "    y, saved_mean, invstd = aten.native_batch_norm.default(x, weight, bias, mean, var, True, 0.1, 1e-05)\n"
        "    return y, saved_mean, invstd\n"
    )
    rewritten = rewrite(source, [torch.randn(shape) * 3 + 1, *torch.rand(4, shape[1])], "native_driver")
    skip_unless_orders_are_known()
    assert "batch_norm({" in rewritten and "mean.copy_(new_mean)" in rewritten


def test_so_has_its_backward_pass(rewrite, threads):
    calls = []
    for shape, wanted in (
        ((4, 64, 10, 10), [True] * 3),
        ((3, 21, 5, 5), [True, False, False]),
        ((9, 40, 7), [True] * 3),
    ):
        call = f"aten.native_batch_norm_backward.default({'{}, ' * 7}True, 1e-05, {wanted})"
        calls.append((call, [*torch.randn(2, *shape), *torch.rand(5, shape[1])], wanted))
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_unless_orders_are_known()
    assert not left_to_aten(rewritten)


def test_a_large_product_that_the_blas_makes_faster_still_skips_rows_of_zeros(rewrite, monkeypatch):
    monkeypatch.setattr(native_ops, "seconds", lambda calls, _: [1, *[1000] * (len(calls) - 1)])
    grad = torch.randn(400, 64) * (torch.arange(400) % 2)[:, None]
    rewritten = rewrite(*function_of([("aten.mm.default({}, {})", [grad, torch.randn(64, 400)], 1)]), "native_driver")
    skip_unless_orders_are_known()
    assert "matmul_if_sparse(" in rewritten


def test_attention_passes_its_probes(rewrite, threads):
    calls = []
    for heads, kv_heads, queries, keys, size, causal in [
        (4, 2, 64, 64, 16, True),
        (2, 2, 37, 37, 24, True),
        (2, 2, 37, 53, 8, False),
        (2, 2, 70, 230, 8, True),
        (2, 1, 300, 100, 16, True),
        (2, 1, 150, 150, 16, False),
        (1, 1, 600, 600, 8, False),
        (1, 1, 33, 513, 8, False),
        (2, 1, 530, 530, 40, True),
    ]:
        q, grad = (torch.randn(2, queries, heads, size).transpose(1, 2) for _ in range(2))
        k, v = (torch.randn(2, keys, kv_heads, size).transpose(1, 2) for _ in range(2))
        mask = [] if causal else [torch.randn(2, 1, queries, keys)]
        rest = "0.0, True" if causal else "attn_mask={}, scale=0.3"
        out = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v)
        calls.append((f"{FLASH}.default({{}}, {{}}, {{}}, {rest})", [q, k, v, *mask], 2))
        rest = rest if causal else f"0.0, False, {rest}"
        calls.append((f"{FLASH}_backward.default({'{}, ' * 6}{rest})", [grad, q, k, v, *out, *mask], 3))
    rewritten = rewrite(*function_of(calls), "native_driver")
    skip_unless_orders_are_known()
    assert not left_to_aten(rewritten)


def test_a_recipe_with_other_bits_is_left_to_aten(rewrite, monkeypatch):
    def in_plain_order(op, results, layouts, kit_header):
        return [f"${results[0]}[0] = 0; for (int i = 0; i < 100; ++i) ${results[0]}[0] += ${op.source}[i];"]

    monkeypatch.setattr(native_ops, "candidates", in_plain_order)
    source, inputs = function_of([("aten.sum.dim_IntList({}, [0], True)", [torch.randn(100)], 1)])
    assert rewrite(source, inputs, "native_driver") == source


def test_a_run_takes_views_and_kernels_and_ends_at_a_write(rewrite, threads):
    source = HEAD + (
        "def f(x, w, grads={}):\n"
        "    w_t = aten.t.default(w)\n"
        "    double = aten.mm.default(x, w_t)\n"
        "    rows = aten.slice.Tensor(double, 0, 2, 6)\n"
        "    silu = aten.silu.default(rows)\n"
        "    grads['a'] = silu\n"
        "    square = aten.mul.Tensor(silu, silu)\n"
        "    total = aten.sum.dim_IntList(square, [0], True)\n"
        "    flat = aten.view.default(total, [16])\n"
        "    x.add_(1)\n"
        "    again = aten.mm.default(x, w_t)\n"
        "    return [grads['a'], flat, again]\n"
    )
    rewritten = rewrite(source, [torch.randn(8, 16), torch.randn(16, 16)], "fuse_pointwise", "native_driver")
    skip_unless_orders_are_known()
    assert rewritten.partition("grads={}):\n")[2] == (
        "    silu, flat = f_native(x, w)\n"
        "    grads['a'] = silu\n"
        "    x.add_(1)\n"
        "    again = f_native_1(x, w)\n"
        "    return [grads['a'], flat, again]\n"
    )
    assert rewritten.count("Library(") == 1
    assert "fused_mul = " not in rewritten


def test_a_size_that_depends_on_the_data_is_not_built_in(rewrite):
    source = HEAD + "def f(x):\n    a = x[x > 0]  # f32[?]\n    y = aten.silu.default(a)  # f32[?]\n    return [y]\n"
    assert rewrite(source, [torch.randn(64)], "fuse_pointwise", "native_driver") == source


def test_large_loops_use_the_threads_and_keep_their_bytes(rewrite, threads):
    source = HEAD + "def f(x, b):\n    y = aten.add.Tensor(x, b)\n    z = aten.mul.Tensor(y, y)\n    return [z]\n"
    rewritten = rewrite(source, [torch.randn(301, 130), torch.randn(130)], "fuse_pointwise")
    assert ("parallel(" in rewritten, left_to_aten(rewritten)) == (threads > 1, [])


@pytest.mark.parametrize("seed", range(20))
def test_values_that_live_together_never_share_memory(seed):
    chance, lives = random.Random(seed), {}
    for step in range(40):
        lives[f"v{step}"] = Life(chance.choice([4, 100, 4096, 5000]), step, step + chance.randrange(6))
    offsets, nbytes = plan_buffers(lives)
    for step in range(46):
        spans = sorted((offsets[n], offsets[n] + x.nbytes) for n, x in lives.items() if x.first <= step <= x.last)
        assert all(end <= start for (_, end), (start, _) in zip(spans, [*spans[1:], (nbytes, 0)], strict=False))
    assert all(offset % 64 == 0 for offset in offsets.values())
    assert nbytes < sum(life.nbytes for life in lives.values()) / 2
