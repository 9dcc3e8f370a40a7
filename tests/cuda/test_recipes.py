"""The grouped products, which call other ops on a card than on a CPU."""

import pytest
import torch

from flatstep.workloads.models import grouped

pytestmark = pytest.mark.gpu

SIZES = [16, 48, 32]


@pytest.mark.parametrize(("recipe", "least", "most"), [("bf16", 0, 0.005), ("fp8_rowwise", 0.02, 0.06)])
def test_all_three_products_are_as_exact_as_their_format(recipe, least, most):
    torch.manual_seed(0)
    x, w, grad = (torch.randn(shape, device="cuda").bfloat16() for shape in [(96, 32), (3, 64, 32), (96, 64)])
    x[16:64] *= 1e6  # with one scale for all, the other rows would vanish
    ends = torch.tensor(SIZES, device="cuda").cumsum(0).int()
    y = grouped.grouped_mm(x.requires_grad_(), w.requires_grad_(), ends, recipe)
    x_grad, w_grad = torch.autograd.grad(y, (x, w), grad)
    with torch.no_grad():
        for group, rows in enumerate(torch.arange(96).split(SIZES)):
            a, b, g = x[rows].float(), w[group].float(), grad[rows].float()
            for found, expected in [(y[rows], a @ b.t()), (x_grad[rows], g @ b), (w_grad[group], g.t() @ a)]:
                assert least < (found.float() - expected).norm() / expected.norm() < most
