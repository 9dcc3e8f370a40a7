import pytest
import torch

from flatten.kit import Library

MATRIX = (torch.float32, (2, 3), (3, 1))
SOURCE = 'extern "C" void f(const float* x, float* y) { for (int i = 0; i < 6; ++i) y[i] = x[i] * x[i] + x[i]; }'


def test_a_kernel_keeps_atens_two_roundings_and_checks_its_inputs():
    kernel = Library(SOURCE).kernel("f", [MATRIX], [MATRIX])
    for x in torch.randn(50, 2, 3):
        assert torch.equal(kernel(x), x * x + x)
    for wrong in (torch.ones(3, 2).t(), torch.ones(3, 3), torch.ones(2, 3).double(), torch.ones(2, 3, device="meta")):
        with pytest.raises(ValueError, match="f takes CPU tensors"):
            kernel(wrong)


def test_a_failed_build_gives_the_compilers_words():
    with pytest.raises(RuntimeError, match="no_such_name"):
        Library("int f() { return no_such_name; }")
