"""The routines of matrix products."""

from typing import Any

from agent.compiler.cpu.routines.value import Operand

_MOST_TRIAL_ELEMENTS = 512 << 20  # `matmul` tries itself out on a copy of each matrix
_MOST_WIDENED_ELEMENTS = 16 << 20  # `bf16_matmul` keeps a float32 copy of each matrix


def _fits_blas(x: Operand) -> bool:
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows)


def products(a: Operand, b: Operand, c: Operand, accumulate: bool = False) -> list[str]:
    """The kit's own product and the library's, of the last two dimensions. A third is indexed by `i`."""
    (m, k), n = a.shape[-2:], b.shape[-1]

    def start(x: Operand) -> str:
        return f"{x} + {x.strides[0]} * i" if len(x.shape) == 3 else str(x)

    if min(m, n, k) == 1 or not (_fits_blas(a) and _fits_blas(b)) or c.strides[-2:] != (n, 1):
        return []
    factors = ", ".join(f"{{{start(x)}, {x.strides[-2]}, {x.strides[-1]}}}" for x in (a, b))
    functions = ["matmul", "blas"] if m * k + k * n + m * n <= _MOST_TRIAL_ELEMENTS else ["blas"]
    return [
        f"{name}({{{m}, {n}, {k}, {factors}, {start(c)}, {n}{', true' if accumulate else ''}}});" for name in functions
    ]


def unless_dense(body: str, kit_header: str) -> str | None:
    """The body with the library's own product, except where the kit's can leave rows of zeros out."""
    return body.replace("matmul(", "matmul_if_sparse(") if "void matmul_if_sparse(" in kit_header else None


def mm(given: dict[str, Any], c: Operand) -> list[str]:
    return products(given["self"], given["mat2"], c)


def addmm(given: dict[str, Any], c: Operand) -> list[str]:
    bias, (m, n) = given["self"], c.shape
    if (given["alpha"], given["beta"], bias.shape, bias.strides) != (1, 1, (n,), (1,)):
        return []
    fill = f"FOR(i, 0, {m}) FOR(j, 0, {n}) {c}[{n} * i + j] = {bias}[j];"
    return [f"{fill}\n{product}" for product in products(given["mat1"], given["mat2"], c, accumulate=True)]


def bmm(given: dict[str, Any], c: Operand) -> list[str]:
    loop = f"parallel(0, {c.shape[0]}, 1, [=](long first, long last) {{ FOR(i, first, last)"
    return [f"{loop} {product} }});" for product in products(given["self"], given["mat2"], c)]


def bf16_product(given: dict[str, Any], c: Operand) -> list[str]:
    """Of `mm` or `addmm`, in each order that ATen's own loops may take for these strides."""
    a, b, bias = given.get("mat1", given["self"]), given["mat2"], given["self"] if "mat1" in given else None
    (m, k), n = a.shape, b.shape[1]
    if bias and (given["alpha"], given["beta"], bias.shape, bias.strides) != (1, 1, (n,), (1,)):
        return []
    if min(m, n) == 1 or k < 4 or not (_fits_blas(a) and _fits_blas(b) and c.is_contiguous):
        return []
    if m * k + k * n + m * n > _MOST_WIDENED_ELEMENTS:
        return []
    orders = ["TREE"] if a.strides[1] == b.strides[0] == 1 else ["DEALT", "CHAIN"]
    factors = ", ".join(f"{{{x}, {x.strides[0]}, {x.strides[1]}}}" for x in (a, b))
    return [f"bf16_matmul({m}, {n}, {k}, {factors}, {bias or 'nullptr'}, {c}, Bf16Order::{each});" for each in orders]
