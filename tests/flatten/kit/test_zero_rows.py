"""Leaving rows of zeros out of a product changes no bit, whatever the other numbers are."""

import ctypes
import itertools
import os
import random
import subprocess
import sys

import pytest
import torch

from flatstep.workloads.digest import canonical_nans
from flatten.kit import header
from flatten.kit.library import Library, build
from tests.flatten.kit.test_kit import AS_INTEL

PRODUCTS = """
Product of(const long* n, const float* a, const float* b, float* c) {
  return {n[0], n[1], n[2], {a, n[3], n[4]}, {b, n[5], n[6]}, c, n[1], bool(n[7])};
}
Order order_in(const long* n) { return {n[8], bool(n[9]), bool(n[10])}; }
extern "C" {
void skipping(const long* n, const float* a, const float* b, float* c) { multiply(of(n, a, b, c), order_in(n)); }
void in_full(const long* n, const float* a, const float* b, float* c) { multiply_picked(of(n, a, b, c), order_in(n)); }
void as_torch(const long* n, const float* a, const float* b, float* c) { matmul(of(n, a, b, c)); }
void if_sparse(const long* n, const float* a, const float* b, float* c) { matmul_if_sparse(of(n, a, b, c)); }
int is_known(const long* n, const float* a, const float* b, float* c) { return order_of(of(n, a, b, c)).block != 0; }
}"""

LIVE = {
    "padding": lambda rows: torch.arange(rows) % 43 < 20,
    "padding on the left": lambda rows: torch.arange(rows) % 43 > 20,
    "holes": lambda rows: torch.rand(rows) < 0.5,
    "none": lambda rows: torch.arange(rows) < 0,
    "all": lambda rows: torch.arange(rows) >= 0,
    "three": lambda rows: torch.randperm(rows) < 3,
    "the last": lambda rows: torch.arange(rows) == rows - 1,
}
ODDITIES = {
    "plain": lambda grad, other, live: None,
    "an inf anywhere": lambda grad, other, live: other[:, 5].masked_fill_(torch.rand(len(other)) < 0.05, torch.inf),
    "a NaN in the last row": lambda grad, other, live: other[-1, -1].fill_(torch.nan),
    "underflow to -0": lambda grad, other, live: (
        grad[:, 0].abs_().mul_(-1e-30),
        other.abs_().mul_(1e-30),
    ),
    "one number in a row of zeros": lambda grad, other, live: grad[len(grad) // 2, -1].fill_(1),
}


@pytest.fixture(scope="module")
def library():
    return Library(header() + PRODUCTS).cdll


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def cases():
    """The factors of a Linear's two gradients, and of a forward pass that starts from a bias."""
    chance = random.Random(0)
    torch.manual_seed(0)
    for live_in in LIVE.values():
        for spoil in ODDITIES.values():
            rows, outputs, inputs = (chance.choice(each) for each in ([86, 341, 430], [16, 128, 150], [64, 100, 192]))
            live = live_in(rows)
            for form in ("input", "weight", "forward"):
                grad = torch.randn(rows, outputs) * live[:, None]  # the zeros have either sign
                other = torch.randn(rows if form == "weight" else outputs, inputs)
                spoil(grad, other, live)
                start = torch.randn(inputs).repeat(rows, 1) if form == "forward" else None
                if start is not None:
                    start[rows // 3] += 1
                yield grad.T if form == "weight" else grad, other, start


def run(function, a, b, start, order=(0, 0, 0)):
    c = torch.full((len(a), b.shape[1]), torch.nan) if start is None else start.clone()
    numbers = torch.tensor([*c.shape, len(b), *a.stride(), *b.stride(), start is not None, *order])
    answer = function(*(ctypes.c_void_p(each.data_ptr()) for each in (numbers, a, b, c)))
    return bits(c), answer


def bits(tensor):
    return canonical_nans(tensor).view(torch.int32)


@pytest.mark.parametrize("order", [(192, 0, 1), (128, 1, 0), (1000, 0, 0)])
def test_any_order_keeps_its_bits(library, threads, order):
    for number, case in enumerate(cases()):
        assert run(library.skipping, *case, order)[0].equal(run(library.in_full, *case, order)[0]), number


def test_the_result_is_torchs(library, threads):
    for number, (a, b, start) in enumerate(cases()):
        expected = bits(a @ b if start is None else torch.addmm(start, a, b))
        assert all(run(each, a, b, start)[0].equal(expected) for each in (library.as_torch, library.if_sparse)), number


def test_the_trial_takes_no_wrong_order_for_a_small_form(library, threads):
    torch.manual_seed(0)
    for m, n, k in itertools.product([2, 3, 5, 39, 256], [2, 3, 8, 65, 70], [2, 3, 4, 9]):
        for a, b in itertools.product(*([torch.randn(x, y), torch.randn(y, x).T] for x, y in ((m, k), (k, n)))):
            assert run(library.as_torch, a, b, None)[0].equal(bits(a @ b)), (m, n, k, a.stride(), b.stride())


def test_an_order_is_known_for_each_count_of_rows(library):
    def is_known(rows):
        return run(library.is_known, torch.ones(rows, 192).T, torch.ones(rows, 256), None)[1]

    if not is_known(512):
        pytest.skip("this BLAS adds in an order that the kit lacks")
    assert [rows for rows in range(150, 420, 7) if not is_known(rows)] == []


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="it is about MKL on x86")
def test_the_same_holds_for_the_code_that_mkl_has_for_intels_cpus():
    command = [sys.executable, "-m", "pytest", "--quiet", __file__, "-k", "is_torchs or is_known"]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(build(AS_INTEL))}, check=True)
