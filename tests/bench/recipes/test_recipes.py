import json

import pytest
import torch

from bench.recipes import timing
from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload
from flatstep.workloads.models import grouped
from flatstep.workloads.models.layers import MoELayer
from flatten.control.baseline import flatten
from tests.commands import call

SIZES = [16, 48, 32]


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("recipe", "least", "most"), [("bf16", 0, 0.005), ("fp8_rowwise", 0.02, 0.06)])
def test_all_three_products_are_as_exact_as_their_format(recipe, least, most):
    torch.manual_seed(0)
    x, w, grad = (torch.randn(shape).bfloat16() for shape in [(96, 32), (3, 64, 32), (96, 64)])
    x[16:64] *= 1e6  # with one scale for all, the other rows would vanish
    ends = torch.tensor(SIZES).cumsum(0).int()
    y = grouped.grouped_mm(x.requires_grad_(), w.requires_grad_(), ends, recipe)
    x_grad, w_grad = torch.autograd.grad(y, (x, w), grad)
    with torch.no_grad():
        for group, rows in enumerate(torch.arange(96).split(SIZES)):
            a, b, g = x[rows].float(), w[group].float(), grad[rows].float()
            for found, expected in [(y[rows], a @ b.t()), (x_grad[rows], g @ b), (w_grad[group], g.t() @ a)]:
                assert least < error(found, expected) < most


def test_the_gpus_scales_by_group_are_the_cpus():
    x = torch.randn(96, 32).bfloat16()
    values, scales = grouped.by_group_columns(x, torch.tensor(SIZES).cumsum(0).int())
    expected = [grouped._by_rows(part.t()) for part in x.split(SIZES)]
    assert values.is_contiguous() and torch.equal(values.float(), torch.cat([a.float() for a, _ in expected], 1))
    assert torch.equal(scales, torch.stack([scale for _, scale in expected]))


def test_the_layer_is_a_mixture_of_its_experts():
    torch.manual_seed(0)
    layer, x = MoELayer(32, 48, 8, "bf16"), torch.randn(5, 32)
    with torch.no_grad():
        w1, w2, w3 = (w.normal_(0, 0.2) for w in (layer.w1, layer.w2, layer.w3))
        expected, normed = torch.zeros_like(x), layer.norm(x)
        for token, row in enumerate(normed):
            for share, e in zip(*layer.router(row).softmax(-1).topk(2), strict=True):
                expected[token] += share * (w2[e] @ (torch.nn.functional.silu(w1[e] @ row) * (w3[e] @ row)))
        torch.testing.assert_close(layer(x), expected)


def test_the_command_gives_both_times_and_the_error(warm, tmp_path):
    flags = ["--shape", "32x16x16x2", "--shape", "(64, 32, 16, 1)", "--steps", 6, "--json"]
    process = call("flatstep", "recipes", "--target", "cpu", *flags, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    rows = json.loads(process.stdout)["shapes"]
    assert [row["shape"] for row in rows] == [[32, 16, 16, 2], [64, 32, 16, 1]] and not list(tmp_path.iterdir())
    assert all(row["bf16_us"] > 0 < row["recipe_us"] and 0.01 < row["gradient_error"] < 0.1 for row in rows)
    assert "0.25x, 4 times slower" in timing.describe([timing.RecipeRow(shape=(1, 2, 3, 4), speedup=0.25)])


@pytest.mark.parametrize(("target", "model"), [("cpu", "grouped_mm"), ("cpu_fsdp2", "moe_layer")])
def test_a_recipe_is_a_setting_of_a_workload_that_flattens(open_session, tmp_path, target, model):
    with open_session(target, tmp_path, model=model, recipe="FP8_rowwise", shape="32x16x32x2") as session:
        flatten(session)
        assert "_scaled_mm" in session.read(session.stored.flattened).text
        row = timing.measure(session.stored, session.pool, print, warmup=0, steps=1)
    assert 0.01 < row.output_error < 0.15, row
    assert 'recipe = "fp8_rowwise"' in session.stored.settings_file.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"recipe": "bf16"}, "not of llama3_tiny"),
        ({"model": "grouped_mm", "recipe": "fp4"}, "'bf16' or 'fp8_rowwise'"),
        ({"model": "grouped_mm", "shape": "64x64"}, "four sizes"),
        ({"model": "grouped_mm", "shape": "64x60x64x2"}, "multiples of 16"),
        ({"model": "grouped_mm", "shape": "64x64x64x8"}, "needs 16 rows"),
        ({"model": "moe_layer", "seq_len": 8}, "a shape in place of"),
    ],
)
def test_bad_settings_are_refused(tmp_path, flags, message):
    with pytest.raises(FlatstepError, match=message):
        StoredWorkload.select("cpu", root=tmp_path, **flags)
