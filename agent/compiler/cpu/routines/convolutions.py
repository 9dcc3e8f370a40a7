"""The routines of convolutions whose kernel is one pixel. On one thread, ATen makes a product for each image."""

import math
from typing import Any

from agent.compiler.cpu.routines.products import products
from agent.compiler.cpu.routines.value import Operand


def _is_pointwise(given: dict[str, Any], *tensors: Operand | None) -> bool:
    steps = [*given["stride"], *given["weight"].shape[2:], given["groups"]]
    is_plain = set(steps) == {1} and not any(given["padding"]) and not given["transposed"]
    return is_plain and all(each.is_contiguous for each in (given["input"], given["weight"], *tensors) if each)


def _images(x: Operand) -> Operand:
    """Each as a matrix of channels by pixels."""
    (count, channels), pixels = x.shape[:2], math.prod(x.shape[2:])
    return x._replace(shape=(count, channels, pixels), strides=(channels * pixels, pixels, 1))


def _matrix(weight: Operand) -> Operand:
    return weight._replace(shape=weight.shape[:2], strides=(weight.shape[1], 1))


def _transposed(x: Operand) -> Operand:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (x.shape, x.strides))
    return x._replace(shape=shape, strides=strides)


def _for_each_image(x: Operand, bodies: list[str]) -> list[str]:
    return [f"for (long i = 0; i < {x.shape[0]}; ++i) {body}" for body in bodies]


def forward(given: dict[str, Any], y: Operand) -> list[str]:
    if given["bias"] or not _is_pointwise(given, y):
        return []
    return _for_each_image(y, products(_matrix(given["weight"]), _images(given["input"]), _images(y)))


def backward(given: dict[str, Any], grad_x: Operand | None, grad_w: Operand | None, bias: Operand | None) -> list[str]:
    if bias or not _is_pointwise(given, given["grad_output"], grad_x, grad_w):
        return []
    grad, x, parts = _images(given["grad_output"]), _images(given["input"]), []
    if grad_x:
        parts.append(_for_each_image(x, products(_transposed(_matrix(given["weight"])), grad, _images(grad_x))))
    if grad_w:
        sums = _for_each_image(x, products(grad, _transposed(x), _matrix(grad_w), accumulate=True))
        parts.append([f"FOR(j, 0, {grad_w.numel}) {grad_w}[j] = 0;\n{body}" for body in sums])
    return ["\n".join(bodies) for bodies in zip(*parts, strict=False)]
