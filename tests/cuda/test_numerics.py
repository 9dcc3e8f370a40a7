"""Each entry of the numerics table gives the bits of its reference. `card.fuse` fails if a probe refuses a kernel.

Only under `--gpu` is that reference ATen. Otherwise, as in CI, it is `tests/emulation/reference.py`, which states our
reading of ATen a second time. That shows faults of indexing and of order, and not that the reading is right.
"""

import re

import pytest
import torch

from agent.compiler.cuda import numerics
from tests.cuda.marks import DTYPES
from tests.random_programs import HEAD

UNARY = [
    *(f"{name}(x)" for name, formula in numerics.FORMULAS.items() if set(re.findall(r"{(\w+)}", formula)) == {"self"}),
    *(f"pow(x, {exponent})" for exponent in numerics.POWERS),
    *(f"{name}(x, 0.3)" for name in ("add", "sub", "rsub", "mul", "div")),
    "gelu(x, approximate='tanh')",
    *(f"_to_copy(x, dtype={dtype})" for dtype in ("torch.bfloat16", "torch.float16", "torch.float32")),
]
BINARY = [
    *(f"{name}(x, y)" for name in ("add", "sub", "mul", "div")),
    *(f"{name}_backward(x, y)" for name in ("tanh", "sigmoid", "silu", "gelu")),
    "gelu_backward(x, y, approximate='tanh')",
    "threshold_backward(x, y, 0.1)",
    "add(x, y, alpha=0.3)",
    "sub(x, y, alpha=3)",
    "where(mask, x, y)",
    "masked_fill(x, mask, float('-inf'))",
    "masked_fill(x, mask, 0.1)",
    "native_dropout_backward(x, mask, 1.1111111111111112)",
]


def program(calls, arguments):
    """Each call has its own inputs, so that each gets a kernel and a probe of its own."""
    own = [re.sub(rf"\b({'|'.join(arguments)})\b", rf"\g<1>{n}", call) for n, call in enumerate(calls)]
    body = "".join(f"    v{n}, *_ = aten.{call}\n".replace(", *_", rest_of(call)) for n, call in enumerate(own))
    names = [f"{name}{n}" for n in range(len(calls)) for name in arguments]
    return f"{HEAD}def f({', '.join(names)}):\n{body}    return [{', '.join(re.findall(r'[vw][0-9]+', body))}]\n"


def rest_of(call):
    if "layer_norm" in call:
        return ", _, _"
    return ", _" if "rms_norm" in call else ""


def fuse_all(card, calls, **tensors):
    fused = card.fuse(program(calls, tensors), [*tensors.values()] * len(calls))
    assert not re.findall(r"= (aten\..*)", fused)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unary_ops_on_all_65536_values(card, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    # Of float32, each sign, exponent and leading 7 bits, with the rest drawn.
    low = torch.randint(2**16, values.shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    fuse_all(card, UNARY, x=(values if dtype.itemsize == 2 else values.int() << 16 | low).view(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ops_of_several_operands(card, dtype):
    fuse_all(
        card, BINARY, x=torch.randn(8, 512, dtype=dtype), y=torch.randn(8, 512, dtype=dtype), mask=torch.randn(512) > 0
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "length"), [(70, 6), (67, 64), (33, 576), (16, 8192)])
def test_sums_of_rows(card, dtype, rows, length):
    calls = ["sum.dim_IntList(x, [1])", "sum.dim_IntList(x, [-1], True)", "mean.dim(x, [-1], True)"]
    if length == 6:  # with fewer elements than a warp has threads
        calls = calls[:1]
    fuse_all(card, calls, x=torch.randn(rows, length, dtype=dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [64, 772, 4608])
def test_norms(card, dtype, length):
    calls = [
        f"_fused_rms_norm.default(x, [{length}], scale, 1e-05)",
        f"_fused_rms_norm.default(x, [{length}], None, None)",
        f"native_layer_norm.default(x, [{length}], scale, bias, 1e-05)",
        f"native_layer_norm.default(x, [{length}], scale, None, 1e-12)",
        f"_fused_rms_norm_backward.default(y, x, [{length}], rstd, scale, [True, False])",
        f"native_layer_norm_backward.default(y, x, [{length}], centre, rstd, scale, bias, [True, False, False])",
        f"native_layer_norm_backward.default(y, x, [{length}], centre, rstd, None, None, [True, False, False])",
    ]
    (x, y), (scale, bias) = torch.randn(2, 2, 3, length, dtype=dtype), torch.randn(2, length, dtype=dtype)
    fuse_all(card, calls, x=x, y=y, scale=scale, bias=bias, centre=torch.randn(2, 3, 1), rstd=torch.rand(2, 3, 1))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [10, 1000, 2052, 10_240, 25_003])
def test_softmax_in_each_of_its_orders(card, dtype, length):
    calls = [
        *(f"{name}.default(x, 1, False)" for name in ("_softmax", "_log_softmax")),
        *(f"{name}_backward_data.default(y, x, 1, {dtype})" for name in ("_softmax", "_log_softmax")),
    ]
    x, y = torch.randn(2, 3, length, dtype=dtype)
    fuse_all(card, calls, x=x, y=y)
