"""Files of ATen calls for the native driver to take over, and what this machine lets a test demand of it."""

import re
from functools import reduce

import pytest
import torch

HEAD = "import torch\n\naten = torch.ops.aten\n\n\n"


def orders_are_known():
    """Whether ATen is seen to add as the recipes assume. Elsewhere an op may rightly stay with ATen."""
    lanes = {"AVX2": 8, "AVX512": 16}.get(torch.backends.cpu.get_cpu_capability())
    if not (lanes and torch.backends.mkl.is_available()):
        return False
    x = torch.randn(200, 128, generator=torch.Generator().manual_seed(0))

    def summed(width):  # four vectors of sums, added in order, and then their lanes in order
        vectors = reduce(torch.add, x.view(200, -1, 4, width).unbind(1))
        return reduce(torch.add, reduce(torch.add, vectors.unbind(1)).unbind(1))

    # The kit calls the BLAS on buffers of its own, so a product must not depend on its addresses.
    moved = torch.empty(x.numel() + 4)[4:].view_as(x).copy_(x)
    return any(torch.equal(x.sum(1), summed(width)) for width in {8, lanes}) and torch.equal(x @ x.T, moved @ moved.T)


def skip_unless_orders_are_known():
    """Call this after the bits have been compared, and before demanding that an op has left ATen."""
    if not orders_are_known():
        pytest.skip("the bits are equal, but this machine's ATen adds in an order that the kit does not know")


def function_of(calls):
    """A function with a line for each (call, its inputs, the number of its results), and the inputs of that.

    In place of the number, a list may say of each result whether it is bound.
    """
    inputs, lines, results = [], [], []
    for call, tensors, count in calls:
        bound = [True] * count if isinstance(count, int) else count
        names = [f"y{len(lines)}_{n}" if is_bound else "_" for n, is_bound in enumerate(bound)]
        lines.append(f"    {', '.join(names)} = {call.format(*(f'x{len(inputs) + n}' for n in range(len(tensors))))}\n")
        inputs, results = inputs + tensors, results + [name for name in names if name != "_"]
    arguments = ", ".join(f"x{n}" for n in range(len(inputs)))
    return f"{HEAD}def f({arguments}):\n{''.join(lines)}    return [{', '.join(results)}]\n", inputs


def left_to_aten(source):
    return re.findall(r"= aten\..*", source)
