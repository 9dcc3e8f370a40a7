"""Seeded rank files with one function, `f`."""

import re

import torch

HEAD = "import torch\n\naten = torch.ops.aten\n\n\n"


def random_program(chance, dtype, lengths=(1, 2, 3, 5, 8, 17), more_calls=()):
    """Straight-line code on odd sizes, with broadcasts, strides, aliasing, writes in place and repeats.

    `lengths` are those of the last dimension. `more_calls` are ATen calls on the values {x} and {y}.
    """
    shape = [*(chance.choice([1, 2, 3, 5, 8, 17]) for _ in range(2)), chance.choice(lengths)]
    inputs = [
        torch.randn(shape),
        torch.randn(shape[::-1]).permute(2, 1, 0),
        torch.randn(shape[-1]),
        torch.randn(shape[0], 1, 1),
    ]
    inputs[0].view(-1)[::3], inputs[1][0] = -0.0, 0.0
    inputs = [x.to(dtype) for x in inputs]
    values = dict(zip("abcd", [x.clone() for x in inputs], strict=True))
    calls = []
    while len(calls) < 40:
        x, y = (chance.choice(list(values)[-6:] if chance.random() < 0.7 else list(values)) for _ in range(2))
        size, number = list(values[x].shape), chance.choice([2, -0.5, 1e-5, 0, 3.3])
        dim, other = (chance.randrange(-len(size), len(size)) for _ in range(2))
        step = chance.choice([1, 1, 2])
        padded = [n + 3 * (d == dim % len(size)) for d, n in enumerate(size)]
        call = chance.choice(
            [
                *(f"{op}.Tensor({x}, {y})" for op in ("add", "sub", "mul", "div")),
                *(f"{op}.Scalar({x}, {number})" for op in ("add", "mul", "div", "rsub")),
                *(f"{op}.default({x})" for op in ("neg", "rsqrt", "reciprocal", "clone", "detach", "tanh", "t")),
                f"add.Tensor({x}, {y}, alpha=3)",
                f"add_.Scalar({x}, {number})",
                f"pow.Tensor_Scalar({x}, {chance.choice([1.0, 2, 3, 0.5])})",
                f"threshold_backward.default({x}, {y}, 0)",
                f"sum.dim_IntList({x}, [{dim}], True)",
                f"silu.default({x})",
                f"silu_backward.default({x}, {y})",
                f"mm.default({x}, {y})",
                f"bmm.default({x}, {y})",
                f"select.int({x}, {dim}, -1)",
                f"mean.dim({x}, [{dim}], True)",
                f"_to_copy.default({x}, dtype={chance.choice([dtype, torch.float32])})",
                f"view.default({x}, {chance.choice([size, [-1], size[::-1]])})",
                f"transpose.int({x}, {dim}, {other})",
                f"permute.default({x}, {chance.sample(range(len(size)), len(size))})",
                f"unsqueeze.default({x}, {dim})",
                f"expand.default({x}, {[n if n > 1 else 3 for n in size]})",
                f"slice.Tensor({x}, {dim}, {chance.choice([0, 1, -2])}, {chance.choice([4, 2**63 - 1])}, {step})",
                f"slice_backward.default({x}, {padded}, {dim}, 1, -2, 1)",
                f"cat.default([{x}, {y}], {dim})",
                *(call.format(x=x, y=y) for call in more_calls),
                *calls[-3:],
            ]
        )
        try:
            result = eval(f"torch.ops.aten.{call}", {"torch": torch}, values)
        except (RuntimeError, IndexError):
            continue
        if result.dim() and 0 < result.numel() < 20_000:
            values[f"v{len(calls)}"] = result
            calls.append(call)
    used = set(re.findall(r"v\d+", " ".join(calls)))
    returned = [f"v{n}" for n in range(40) if chance.random() < (0.1 if f"v{n}" in used else 0.8)]
    body = "".join(f"    v{n} = aten.{call}\n" for n, call in enumerate(calls))
    return f"{HEAD}def f(a, b, c, d):\n{body}    return [{', '.join(returned)}]\n", inputs
