import re
from unittest import mock

import pytest
import torch

from bench.worker.profiling import breakdown, zeros
from bench.worker.profiling.cpu import CpuProfile
from flatstep.training.runtime.flat_step import import_rank_file
from flatten.kit import kit_files, library_lines

KERNELS = """
extern "C" void fused_mul(const float* x, float* y) { FOR(i, 0, 512 * 400) y[i] = x[i] * 2; }
extern "C" void native(const float* x, const float* w, float* y) {
  Scratch scratch(4 * 512 * 400);
  TIMED(fused_mul)(x, scratch.at());
  matmul({512, 64, 400, {scratch.at(), 400, 1}, {w, 64, 1}, y, 64});
}"""
STEP = """
native = library.kernel("native", "f32[512, 400], f32[400, 64] -> f32[512, 64]")

def step(x, w):
    y = native(x, w)
    return y.sin()
"""


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    for name, data in kit_files("m").items():
        (folder / name).write_bytes(data)
    (file := folder / "m_rank0.py").write_text(
        "\n".join(library_lines("KERNELS", "library", KERNELS, "m_kit.py")) + STEP
    )
    module, x, w = import_rank_file(file, file.read_bytes()), torch.full((512, 400), 0.4242), torch.ones(400, 64)
    x[128:] = 0
    module.step(x, w)
    # Or which rows there are would depend on the times.
    with mock.patch.object(breakdown, "_LEAST_SHARE", 0), mock.patch.object(zeros, "_LEAST_TIME_SHARE", 0):
        profile = CpuProfile(lambda: module.step(x, w), 3, module)
        profile.diagnose(peak_tflops=0.1)
        return profile.text()


def tables(text):
    """Each table's whole, and its rows as their depth and their milliseconds."""
    for block in re.split(r"\n(?=[A-Z])", text)[:2]:
        rows = re.findall(r"([\d.]+) ms +\d+%  ( *)", block)
        yield float(re.search(r"([\d.]+) ms", block)[1]), [(len(indent) // 2, float(ms)) for ms, indent in rows]


def test_each_level_adds_up_to_the_one_above(text):
    for whole, rows in tables(text):
        rows = [(-1, whole), *rows]
        for number, (depth, ms) in enumerate(rows):
            end = next((n for n in range(number + 1, len(rows)) if rows[n][0] <= depth), len(rows))
            if inside := [each for level, each in rows[number:end] if level == depth + 1]:
                assert sum(inside) == pytest.approx(ms, abs=0.011), text


def test_it_looks_inside_a_native_function_and_counts_its_work(text):
    assert re.search(r"%      fused_mul, 1 calls", text), text
    assert re.search(r"%      matmul 512 x 400 x 64, 1 calls, [\d,]+ GFLOPS", text), text
    assert re.search(r"native\(x, w\) \[[\d.]+ GFLOP, 1.1 MB, so [\d.]+ ms at the limits\]", text), text
    assert re.search(r"  512 x 400 x 64: (k = \d+|the kit knows no order)", text), text
    assert "knows no order" in text or "75% left out as zeros" in text


def test_it_gives_the_share_of_zeros_and_no_value(text):
    assert "y, f32[512, 64]: 75% zeros, and 75% of the rows are all zeros" in text and "0.4242" not in text
