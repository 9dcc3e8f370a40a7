"""ATen's CUDA kernels as whole-tensor formulas on the CPU: what the generated kernels are held to without a card.

It shares only the table of orders with the compiler. The ops that are not here have the same bits on both devices,
or stay with ATen.
"""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from agent.compiler.cuda import orders
from tests.emulation.folds import Sum, Welford, fma, reduce

aten = torch.ops.aten
_SQRT_HALF, _BETA, _KAPPA = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


def _exactly(name):
    return lambda x: getattr(torch, name)(x.double()).float()


exp, log, sin, cos, erf, tanh, sqrt, rsqrt = map(_exactly, ["exp", "log", "sin", "cos", "erf", "tanh", "sqrt", "rsqrt"])


def _single(number):
    return torch.tensor(number, dtype=torch.float32)


class _Formulas:
    """Each takes and gives float32. `r` rounds to the dtype of the op's result."""

    exp, log, sin, cos, erf, tanh, sqrt, rsqrt = map(staticmethod, (exp, log, sin, cos, erf, tanh, sqrt, rsqrt))

    def __init__(self, dtype):
        self.dtype = dtype

    def r(self, x):
        return x.to(self.dtype).float()

    def add(self, x, y, alpha=1):
        return fma(y, alpha, x)

    def sub(self, x, y, alpha=1):
        return fma(y, -alpha, x)

    def rsub(self, x, y, alpha=1):
        return fma(x, -alpha, y)

    def mul(self, x, y):
        return x * y

    def div(self, x, y):
        return x / y if isinstance(y, torch.Tensor) else x * (1 / torch.tensor(y, dtype=torch.float64)).float()

    def true_div(self, x, y):
        return x / _single(y)

    def lerp(self, x, end, weight):
        weight = _single(weight)
        return fma(weight, end - x, x) if abs(weight) < 0.5 else fma(x - end, 1 - weight, end)

    def addcmul(self, x, a, b, value=1):
        return fma(a, b, x) if _single(value) == 1 else fma(_single(value), a * b, x)

    def addcdiv(self, x, a, b, value=1):
        return fma(_single(value), a / b, x)

    def pow(self, x, exponent):
        special = {1: x, 2: x * x, 3: self.r(x * x) * x, 0.5: sqrt(x), -0.5: rsqrt(x), -1: x.reciprocal()}
        return special[exponent] if exponent in special else x**exponent

    def relu(self, x):
        return x.clamp_min(0) + 0.0

    def sigmoid(self, x):
        return (1 + exp(-x)).reciprocal()

    def silu(self, x):
        return x / (1 + exp(-x))

    def gelu(self, x, approximate="none"):
        return 0.5 * x * (1 + (self._inner_tanh(x) if approximate == "tanh" else erf(x * _SQRT_HALF)))

    def threshold_backward(self, grad, x, threshold):
        return grad.masked_fill(x <= self.r(_single(threshold)), 0)

    def tanh_backward(self, grad, y):
        return grad * (fma(-y, y, 1) if self.dtype == torch.float32 else self.r(1 - self.r(y * y)))

    def sigmoid_backward(self, grad, y):
        return self.r(grad * self.r(1 - y)) * y

    def silu_backward(self, grad, x):
        return grad * self.sigmoid(x) * fma(x, 1 - self.sigmoid(x), 1)

    def gelu_backward(self, grad, x, approximate="none"):
        if approximate == "none":
            return grad * fma(0.5, 1 + erf(x * _SQRT_HALF), x * (exp(-0.5 * x * x) * (_BETA / 2)))
        t, slope = self._inner_tanh(x), _BETA * fma(3 * _single(_KAPPA), x * x, 1)
        return grad * fma(0.5, 1 + t, 0.5 * x * fma(-t, t, 1) * slope)

    def native_dropout_backward(self, grad, mask, scale):
        return mask * grad * scale

    def sum(self, x, dim=None, keepdim=False):
        is_by_rows = dim in ([-1], [x.dim() - 1]) and x.numel()
        order = is_by_rows and orders.of_sum(x.numel() // x.shape[-1], x.shape[-1], self.dtype.itemsize)
        if not order:
            return x.sum(dim, keepdim)
        (total,) = reduce(Sum(), order, x)
        return total if keepdim else total.squeeze(-1)

    def mean(self, x, dim=None, keepdim=False):
        total = self.sum(x, dim, keepdim)
        return total * (_single(total.numel()) / _single(x.numel()))

    def _softmax(self, x, dim, half_to_float):
        shifted, total = self._shifted_and_total(x.movedim(dim, -1))
        return (exp(shifted) / total).movedim(-1, dim)

    def _log_softmax(self, x, dim, half_to_float):
        shifted, total = self._shifted_and_total(x.movedim(dim, -1))
        return (shifted - log(total)).movedim(-1, dim)

    def _softmax_backward_data(self, grad, y, dim, dtype):
        return fma(-y, self._backward_total(self.r(grad * y), dim), self.r(grad * y))

    def _log_softmax_backward_data(self, grad, y, dim, dtype):
        return fma(-exp(y), self._backward_total(grad, dim), grad)

    def _fused_rms_norm(self, x, shape, weight, eps):
        (squares,) = reduce(Sum(), orders.NORM, x, x)
        rstd = rsqrt(squares / _single(shape[0]) + (torch.finfo().eps if eps is None else eps))
        return rstd * x if weight is None else weight * (rstd * x), rstd

    def native_layer_norm(self, x, shape, weight, bias, eps):
        mean, squares, _ = reduce(Welford(), orders.NORM, x)
        rstd = rsqrt(squares / _single(shape[0]) + eps)
        return fma(1 if weight is None else weight, rstd * (x - mean), -0.0 if bias is None else bias), mean, rstd

    def _fused_rms_norm_backward(self, grad, x, shape, rstd, weight, wanted):
        return self.native_layer_norm_backward(grad, x, shape, None, rstd, weight, None, [*wanted, False])[:2]

    def native_layer_norm_backward(self, grad, x, shape, mean, rstd, weight, bias, wanted):
        x, weight, length = x if mean is None else x - mean, 1 if weight is None else weight, _single(shape[0])
        (along,) = reduce(Sum(), orders.NORM_BACKWARD, rstd, grad * weight * x)
        value = fma(grad, length * weight, -(x * rstd * along))
        if mean is not None:
            value = value - reduce(Sum(), orders.NORM_BACKWARD, grad * weight)[0]
        of_weights = (each.reshape(-1, *shape).sum(0) for each in (grad * x * rstd, grad))
        results = [value * (length.reciprocal() * rstd), *of_weights]
        return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]

    def _inner_tanh(self, x):
        return tanh(_BETA * fma(_KAPPA, x * x * x, x))

    def _shifted_and_total(self, x):
        shifted = x - x.amax(-1, keepdim=True)
        return shifted, reduce(Sum(), orders.of_softmax(x.shape[-1], self.dtype.itemsize), exp(shifted))[0]

    def _backward_total(self, terms, dim):
        order = orders.of_softmax_backward(terms.shape[dim], self.dtype.itemsize)
        return reduce(Sum(), order, terms.movedim(dim, -1))[0].movedim(-1, dim)


def _attention(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, scale=scale)
    state = torch.zeros(2, dtype=torch.uint64)
    return torch.empty_like(q).copy_(out), logsumexp.contiguous(), None, None, 0, 0, state, state[0].clone(), None


def _attention_backward(grad, q, k, v, out, logsumexp, *rest, scale=None):
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    grads = backward(grad, q, k, v, out, logsumexp, 0.0, rest[5], scale=scale)
    return [torch.empty_like(x).copy_(grad) for x, grad in zip((q, k, v), grads, strict=True)]


_ONLY_ON_CUDA = {
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
}


class AtenOfAGpu(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func._opname, kwargs or {}
        if name in _ONLY_ON_CUDA:
            return _ONLY_ON_CUDA[name](*args, **kwargs)
        if name.startswith("_foreach_") and name.removeprefix("_foreach_").rstrip("_") in vars(_Formulas):
            return _for_each(name.removeprefix("_foreach_"), args, kwargs)
        formula = vars(_Formulas).get(name.removesuffix("_"))
        if not (formula and any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in args)):
            return func(*args, **kwargs)
        if "norm" in name:  # contiguous, with the statistics in float32
            first, *others = _compute(name, args[0].dtype, args, kwargs, statistics=True)
            dtype = args[0].dtype if "backward" in name else torch.float32
            return _contiguous(first, args[0].dtype), *(_contiguous(x, dtype) for x in others)
        result = func(args[0].clone(), *args[1:], **kwargs) if name.endswith("_") else func(*args, **kwargs)
        value = _compute(name.removesuffix("_"), result.dtype, args, kwargs)
        return (args[0] if name.endswith("_") else result).copy_(value)


def _for_each(name, args, kwargs):
    """Unlike the op for one tensor, this really divides by a number."""
    formula, results = name.rstrip("_").replace("div", "true_div") if name.startswith("div") else name.rstrip("_"), []
    for n, first in enumerate(args[0]):
        value = _compute(formula, first.dtype, [x[n] if isinstance(x, list) else x for x in args], kwargs)
        results.append((first if name.endswith("_") else torch.empty_like(first)).copy_(value))
    return None if name.endswith("_") else results


def _compute(name, dtype, args, kwargs, statistics=False):
    def widened(x):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        return x.float() if statistics else x.to(dtype).float()

    return getattr(_Formulas(dtype), name)(*map(widened, args), **kwargs)


def _contiguous(x, dtype):
    return None if x is None else torch.empty(x.shape, dtype=dtype).copy_(x)
