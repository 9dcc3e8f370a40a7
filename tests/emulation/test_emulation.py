"""The emulation itself: it finds faults in kernels, and its formulas are the ops that they stand for."""

import pytest
import torch

from tests.cuda.test_numerics import BINARY, UNARY
from tests.emulation.cards import EmulatedCard
from tests.random_programs import HEAD

FAULTS = {
    "y[threadIdx.x] = x[threadIdx.x + 1];": "outside the kernel's tensors",
    "y[threadIdx.x + 1] = 0;": "outside the kernel's tensors",
    "y[0] = load<4>(x + 1)[0];": "misaligned",
    "if (threadIdx.x < 32) __syncthreads();": "barrier",
}
ROWS = [
    "_softmax(x, 1, False)",
    "_log_softmax(x, 1, False)",
    "_softmax_backward_data(y, x, 1, torch.float32)",
    "_log_softmax_backward_data(y, x, 1, torch.float32)",
    "mean(x, [1], True)",
    "_fused_rms_norm(x, [512], y[0], 1e-5)[0]",
    "native_layer_norm(x, [512], y[0], y[1], 1e-5)",
    "native_layer_norm_backward(y, x, [512], x[:, :1] + 0, y[:, :1] + 0, y[0], y[1], [True, True, True])",
]


@pytest.mark.parametrize("body", FAULTS)
def test_a_faulty_kernel_fails_its_launch(tmp_path, body):
    source = f'#include "kit.h"\nKERNEL(64) k(const float* x, float* y) {{ {body} }}'
    with EmulatedCard(tmp_path).in_use() as card:
        kit = card.load(f"{HEAD}import runpy\nkit = runpy.run_path({str(tmp_path / 'm_kit.py')!r})").kit
        kernel = kit["CudaLibrary"](source).kernel("k", "f32[64] -> f32[64]", blocks=1, threads=64)
        with pytest.raises(RuntimeError, match=FAULTS[body]):
            kernel(torch.zeros(64))


@pytest.mark.parametrize("call", [*UNARY, *BINARY, *ROWS])
def test_each_formula_is_close_to_the_cpus_op(tmp_path, call):
    x, y = torch.randn(2, 20, 512, generator=torch.Generator().manual_seed(0))
    scope = {"torch": torch, "x": x, "y": y, "mask": y > 0}
    with EmulatedCard(tmp_path).running():
        found = eval(f"torch.ops.aten.{call}", scope)
    expected = eval(f"torch.ops.aten.{call}", scope)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
