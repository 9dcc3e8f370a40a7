"""Save what ATen computes on this card, so that formulas and orders of summing can be checked later with no card.

    python benchmarks/card_reference.py FILE [DEVICE]

It imports nothing of flatstep. Only results are saved: each group draws its inputs on the CPU from a fixed seed, as
integers, so that any machine draws the same. `torch.load(FILE)` gives `facts`, `results` by name, and `errors`.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten
Cases = Iterator[tuple[str, Callable[[], Any]]]
"""Names, each with the call that gives its tensors. A call is made before the next case is asked for."""

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
WIDTHS = (64, 128, 384, 576, 768, 1024, 2048, 4096)  # of real models' heads and hidden states
SOFTMAX_WIDTHS = (128, 512, 1024, 2048, 8192, 30_522, 49_152, 50_257, 128_256, 151_936)  # lengths and vocabularies
_UNARY = ("neg", "abs", "relu", "exp", "log", "sin", "cos", "erf", "tanh", "sigmoid", "silu", "gelu", "sqrt", "rsqrt")
_KEPT_ROWS, _KEPT_COLUMNS = 4, 1024


class Inputs:
    """Draws the same tensors on any machine, and puts them on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(0)

    def draw(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """The values lie evenly between -4 and 4."""
        return (torch.randint(-(2**23), 2**23, shape, generator=self._generator) / 2**21).to(dtype).to(self.device)


def unary_ops(inputs: Inputs) -> Cases:
    """Each op on all 65,536 values of the 16-bit types, and on drawn values of float32."""
    calls: dict[str, Callable[..., Any]] = {name: getattr(aten, name) for name in (*_UNARY, "reciprocal")}
    calls["gelu tanh"] = partial(F.gelu, approximate="tanh")
    calls |= {f"pow {power}": partial(torch.pow, exponent=power) for power in (2, 3, 0.5, -0.5, -1, -2)}
    calls |= {f"{name} 0.3": partial(getattr(torch, name), other=0.3) for name in ("add", "sub", "rsub", "mul", "div")}
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).to(inputs.device)
    for dtype in FLOATS:
        x = every.view(dtype) if dtype in HALVES else inputs.draw(dtype, 4096)
        yield from ((f"{name} {dtype}", partial(call, x)) for name, call in calls.items())


def binary_ops(inputs: Inputs) -> Cases:
    names = ("add", "sub", "mul", "div", "tanh_backward", "sigmoid_backward", "silu_backward", "gelu_backward")
    calls: dict[str, Callable[..., Any]] = {name: getattr(aten, name) for name in names}
    calls["gelu_backward tanh"] = partial(aten.gelu_backward, approximate="tanh")
    calls |= {f"{name} alpha 0.3": partial(getattr(aten, name), alpha=0.3) for name in ("add", "sub")}
    for dtype in FLOATS:
        x, y = inputs.draw(dtype, 2, 4096)
        yield from ((f"{name} {dtype}", partial(call, x, y)) for name, call in calls.items())


def adamw(inputs: Inputs) -> Cases:
    """The weight and its two averages after each of three steps."""

    def steps(weight: Tensor, grads: Tensor, foreach: bool) -> list[Tensor]:
        optimizer, after = torch.optim.AdamW([param := weight.clone()], lr=0.01, foreach=foreach), []
        for grad in grads:
            param.grad = grad
            optimizer.step()
            after.append(torch.stack([param, *(optimizer.state[param][key] for key in ("exp_avg", "exp_avg_sq"))]))
        return after

    for dtype in FLOATS:
        weight, grads = inputs.draw(dtype, 1027), inputs.draw(dtype, 3, 1027)
        yield from ((f"foreach={each} {dtype}", partial(steps, weight, grads, each)) for each in (True, False))


def sums_and_norms(inputs: Inputs) -> Cases:
    """Of 512 rows, since their number decides ATen's order. A norm comes with its `mean`, `rstd` and gradient."""

    def rms_norm(x: Tensor, grad: Tensor, weight: Tensor) -> list[Tensor]:
        y, rstd = aten._fused_rms_norm(x, weight.shape, weight, 1e-5)
        return _first(y, rstd, aten._fused_rms_norm_backward(grad, x, weight.shape, rstd, weight, [True, False])[0])

    def layer_norm(x: Tensor, grad: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
        y, mean, rstd = aten.native_layer_norm(x, weight.shape, weight, bias, 1e-5)
        grads = aten.native_layer_norm_backward(grad, x, weight.shape, mean, rstd, weight, bias, [True, False, False])
        return _first(y, mean, rstd, grads[0])

    for dtype in (torch.bfloat16, torch.float32):
        for width in WIDTHS:
            (x, grad), (weight, bias) = inputs.draw(dtype, 2, 512, width), inputs.draw(dtype, 2, width)
            yield f"sum {width} {dtype}", partial(torch.sum, x, 1)
            yield f"mean {width} {dtype}", partial(torch.mean, x, 1)
            yield f"rms_norm {width} {dtype}", partial(rms_norm, x, grad, weight)
            yield f"layer_norm {width} {dtype}", partial(layer_norm, x, grad, weight, bias)


def softmaxes(inputs: Inputs) -> Cases:
    """A host cannot reproduce `expf`. So the inputs lie on a grid, and `expf` is saved for each distance on that."""

    def both_ways(name: str, x: Tensor, grad: Tensor) -> list[Tensor]:
        y = getattr(aten, name)(x, 1, False)
        return _first(y, getattr(aten, f"{name}_backward_data")(grad, y, 1, x.dtype))

    yield "expf of 0, -1/32, ... -8", partial(torch.exp, (torch.arange(257) / -32).to(inputs.device))
    for dtype in (torch.bfloat16, torch.float32):
        for width in SOFTMAX_WIDTHS:
            x, grad = inputs.draw(torch.float32, 2, _KEPT_ROWS, width).mul(32).round().div(32).to(dtype)
            for name in ("_softmax", "_log_softmax"):
                yield f"{name} {width} {dtype}", partial(both_ways, name, x, grad)


def flash_attention(inputs: Inputs) -> Cases:
    """The first head's output and gradients. The backward pass is split as often as the heads fit into the card."""

    def attend(tensors: Tensor, heads: int, is_causal: bool) -> list[Tensor]:
        *operands, grad = (each.repeat(1, heads, 1, 1) for each in tensors)
        q, k, v = (each.requires_grad_() for each in operands)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            y = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return [each[0, 0] for each in (y, *torch.autograd.grad(y, (q, k, v), grad))]

    for size, is_causal in ((64, True), (64, False), (128, True)):
        tensors = inputs.draw(torch.bfloat16, 4, 1, 1, 512, size) / 4
        for splits in (1, 2, 3):
            heads = -(-_multiprocessors(inputs.device) // splits)
            yield f"{size} causal={is_causal} {splits} splits", partial(attend, tensors, heads, is_causal)


def column_sums(inputs: Inputs) -> Cases:
    """These are the gradients of a bias and of the norms' weights."""

    def of_norms(x: Tensor, grad: Tensor) -> list[Tensor]:
        shape, one = x.shape[1:], torch.ones_like(x[0])
        mean, rstd = (x.new_full((len(x), 1), value, dtype=torch.float32) for value in (0.1, 0.7))
        both = aten.native_layer_norm_backward(grad, x, shape, mean, rstd, one, one, [False, True, True])[1:]
        return [*both, aten._fused_rms_norm_backward(grad, x, shape, rstd, one, [False, True])[1]]

    for dtype in (torch.bfloat16, torch.float32):
        for rows, width in ((512, 576), (8192, 768), (8192, 2048), (65_536, 128)):
            x, grad = inputs.draw(dtype, 2, rows, width)
            yield f"sum {rows} x {width} {dtype}", partial(torch.sum, grad, 0)
            yield f"norms {rows} x {width} {dtype}", partial(of_norms, x, grad)


def dropout(inputs: Inputs) -> Cases:
    """Two masks in a row after the seed 7. Before and after each is the generator's state: its seed and offset."""

    def masks(x: Tensor) -> list[Tensor]:
        torch.manual_seed(7)
        state = torch.get_rng_state if x.is_cpu else torch.cuda.get_rng_state
        return [state(), torch.native_dropout(x, 0.1, True)[1], state(), torch.native_dropout(x, 0.1, True)[1], state()]

    for dtype in (torch.bfloat16, torch.float32):
        for count in (1001, 4096, 2_400_000):  # the last has more than the card's threads take in one turn
            yield f"{count} {dtype}", partial(masks, torch.ones(count, dtype=dtype, device=inputs.device))


def foreach_norms(inputs: Inputs) -> Cases:
    for dtype in FLOATS:
        tensors = [inputs.draw(dtype, count) for count in (1, 7, 2048, 65_536, 65_537, 1_000_003, 2048 * 2048)]
        yield str(dtype), partial(torch._foreach_norm, tensors)


GROUPS = (unary_ops, binary_ops, adamw, sums_and_norms, softmaxes, flash_attention, column_sums, dropout, foreach_norms)


def _first(*results: Tensor) -> list[Tensor]:
    """An order of summing shows in any element of a row, so a corner of each result will do."""
    return [each[:_KEPT_ROWS, :_KEPT_COLUMNS] for each in results]


def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def _on_the_host(results: Any) -> Any:
    if isinstance(results, Tensor):
        return results.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return list(map(_on_the_host, results))


def main(file: str, device_name: str = "cuda") -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    device, results, errors = torch.device(device_name), dict[str, Any](), dict[str, str]()
    facts = {"torch": str(torch.__version__), "cuda": torch.version.cuda, "multiprocessors": _multiprocessors(device)}
    facts["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else device_name
    for group in GROUPS:
        for case, call in group(Inputs(device)):
            name = f"{group.__name__}: {case}"
            try:
                results[name] = _on_the_host(call())
            except RuntimeError as error:
                errors[name] = str(error).partition("\n")[0][:300]
                print(f"{name} failed: {errors[name]}")
        torch.save({"facts": facts, "results": results, "errors": errors}, file)  # in case the time runs out
        print(f"After {group.__name__}, {file} has {len(results)} results, and {len(errors)} have failed", flush=True)
    sys.exit(1 if errors else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
