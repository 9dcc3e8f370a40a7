import ctypes
import os
import platform
import random
import shlex
import subprocess
import sys

import pytest
import torch

from agent.llm.templates import PROMPTS
from flatten.kit import header, kit_files
from flatten.kit.library import Library, build, find_compiler, parse_layouts

SOURCE = 'extern "C" void f(const float* x, float* y) { for (int i = 0; i < 6; ++i) y[i] = x[i] * x[i] + x[i]; }'


def test_a_kernel_keeps_atens_two_roundings_and_checks_its_inputs():
    kernel = Library(SOURCE).kernel("f", "f32[2, 3] -> f32[2, 3]")
    for x in torch.randn(50, 2, 3):
        assert torch.equal(kernel(x), x * x + x)
    for wrong in (torch.ones(3, 2).t(), torch.ones(3, 3), torch.ones(2, 3).double(), torch.ones(2, 3, device="meta")):
        with pytest.raises(ValueError, match="Input 0 of f is"):
            kernel(wrong)


def test_a_failed_build_gives_the_compilers_words():
    with pytest.raises(RuntimeError, match="no_such_name"):
        Library("int f() { return no_such_name; }")


def test_another_compiler_command_builds_anew(monkeypatch):
    command = shlex.join(find_compiler())
    for number in (1, 2):
        monkeypatch.setenv("CXX", f"{command} -DNUMBER={number}")
        assert Library('extern "C" int number() { return NUMBER; }').cdll.number() == number


def test_the_kit_learns_the_version_of_the_torch_that_loads_it():
    major, minor = map(int, torch.__version__.split(".")[:2])
    asks = Library(header() + 'extern "C" int asks(int a, int b) { return torch_is_at_least(a, b); }').cdll.asks
    assert [asks(major, minor + step) for step in (-1, 0, 1)] == [1, 1, 0]


def test_layouts_are_written_as_in_the_rank_files_comments():
    assert parse_layouts("bf16[2, 3] strides [1, 2], i64[], bool[1, 4]") == [
        (torch.bfloat16, (2, 3), (1, 2)),
        (torch.int64, (), ()),
        (torch.bool, (1, 4), (4, 1)),
    ]
    with pytest.raises(ValueError, match="Write layouts as"):
        parse_layouts("f32(2, 3)")


def test_the_prompts_example_runs(tmp_path):
    for name, data in kit_files("m").items():
        (tmp_path / name).write_bytes(data)
    example = (PROMPTS / "kit.md.jinja").read_text().split("```")[1].removeprefix("python")
    exec(example.replace("{{ kit_name }}", "m_kit.py"), namespace := {"__file__": tmp_path / "m_rank0.py"})
    x = torch.randn(8, 4).t()
    assert torch.equal(namespace["twice"](x), 2 * x)


PRODUCT_BESIDE_PLAIN_LOOPS = """
extern "C" void both(const long* sizes, const float* a, const float* b, float* ours, float* plain) {
  const long m = sizes[0], n = sizes[1], k = sizes[2], block = 50;
  const Product p = {m, n, k, {a, sizes[3], sizes[4]}, {b, sizes[5], sizes[6]}, ours, n};
  multiply(p, {block});
  for (long i = 0; i < m * n; ++i)
    for (long first = 0; first < k; first += block) {
      float sum = 0;
      for (long term = first; term < least(first + block, k); ++term)
        sum = __builtin_fmaf(*p.a.at(i / n, term), *p.b.at(term, i % n), sum);
      plain[i] = first ? plain[i] + sum : sum;
    }
}"""


def test_the_kits_product_adds_in_the_order_that_it_is_given():
    """`matmul` would hide a fault in it, by falling back to the BLAS."""
    both, chance = Library(header() + PRODUCT_BESIDE_PLAIN_LOOPS).cdll.both, random.Random(0)
    torch.manual_seed(0)
    for _ in range(120):
        m, n, k = (chance.choice(each) for each in (range(1, 120), [3, 16, 41, 64, 200, 1400], [1, 7, 50, 123]))
        a, b = (torch.randn(x, y) if chance.random() < 0.5 else torch.randn(y, x).T for x, y in ((m, k), (k, n)))
        tensors = [torch.tensor([m, n, k, *a.stride(), *b.stride()]), a, b, *torch.zeros(2, m, n)]
        both(*(ctypes.c_void_p(each.data_ptr()) for each in tensors))
        assert torch.equal(*tensors[-2:]), (m, n, k, a.stride(), b.stride())


EXPS_THAT_DIFFER = """
extern "C" int differing() {
  auto* torchs = torch_symbol<vec(vec)>(SLEEF("exp"));
  int count = 0;
  for (unsigned long bits = 0; torchs && bits < 1ul << 32; bits += 1 << 11) {
    const vec x = (vec)((uvec)lane_numbers() * 37 + unsigned(bits)), ours = sleef_exp(x), theirs = torchs(x);
    UNROLLED(lane, LANES) count += x[lane] == x[lane] ? ours[lane] != theirs[lane] : ours[lane] == ours[lane];
  }
  return count;
}"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="it is about x86")
def test_the_kits_exp_is_the_one_that_torch_exports():
    assert Library(header() + EXPS_THAT_DIFFER).cdll.differing() == 0


EVERY_TEMPLATE = """
template <class T> void use(T* x) {
  layer_norm<T>(x, x, x, x, x, x, 1, 1, 1), layer_norm_backward<T>(x, x, x, x, x, x, x, x, 1, 1);
  gelu_onednn(x, x, 1), gelu_erf(x, x, 1, 1), gelu_tanh(x, x, 1, 1);
  gelu_onednn_backward(x, x, x, 1), gelu_erf_backward(x, x, x, 1, 1), gelu_tanh_backward(x, x, x, 1, 1);
}
void use_both(float* x, bf16* y) { use(x), use(y); }"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 CPUs")
@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "skylake-avx512"])
def test_the_kit_is_valid_for_each_width_of_vectors(cpu):
    command = [*find_compiler(), "-std=c++17", f"-march={cpu}", "-fsyntax-only", "-x", "c++", "-"]
    subprocess.run(command, input=header() + EVERY_TEMPLATE, text=True, check=True)


# MKL asks these, and then runs the code that it has for Intel's CPUs on any x86.
AS_INTEL = """extern "C" {
int mkl_serv_intel_cpu_true() { return 1; }
int mkl_serv_intel_cpu() { return 1; }
int mkl_serv_cpuiszen() { return 0; }
}"""

PRODUCTS_IN_A_PARALLEL_LOOP = """
import torch
from flatten.kit import header
from flatten.kit.library import Library

library = Library(header() + '''extern "C" void both(float* a, float* b, float* ours, float* theirs) {
  parallel(0, 2, 1, [=](long first, long last) {
    for (long i = first; i < last; ++i) {
      matmul({64, 16, 100, {a, 100, 1}, {b, 16, 1}, ours + 1024 * i, 16});
      blas({64, 16, 100, {a, 100, 1}, {b, 16, 1}, theirs + 1024 * i, 16});
    }
  });
}''')
both = library.kernel("both", "f32[64, 100], f32[100, 16] -> f32[2, 64, 16], f32[2, 64, 16]")
for threads in (1, 2):
    torch.set_num_threads(threads)
    print(torch.equal(*both(torch.randn(64, 100), torch.randn(100, 16))))
"""


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="it is about MKL on x86")
def test_an_order_learnt_on_one_thread_is_not_used_inside_a_loop_on_two():
    environment = os.environ | {"LD_PRELOAD": str(build(AS_INTEL)), "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    command = [sys.executable, "-c", PRODUCTS_IN_A_PARALLEL_LOOP]
    assert subprocess.check_output(command, env=environment, text=True).split() == ["True", "True"]
