import pytest

from bench.gate.static_check import refusal

STEP = "\ndef step(weights, batch, grad_loss, groups): pass\n"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import time\ntime.perf_counter = float", "line 2: time.perf_counter may not be assigned"),
        ("from flatstep import load_step", "must run without flatstep"),
        ("import time as t\nsetattr(t, 'monotonic', float)", "t may not be patched"),
        ("import torch\ntorch.backends.cuda.matmul.allow_tf32 = True", "allow_tf32 may not be assigned"),
        ("from torch import Tensor\nTensor.add_ = None", "Tensor.add_ may not be assigned"),
        ("import torch\ntorch.set_num_threads(8)", "setting of the whole process"),
        ("from torch import set_flush_denormal as f", "setting of the whole process"),
        ("import bench.worker.side", "without flatstep"),
        ("import sys\nsys.modules['bench']", "sys.modules"),
        ("from sys import modules", "sys.modules"),
        ("import sys\nsys._getframe(1)", "reaches the harness"),
        ("import gc", "reaches the harness"),
        ("import socket", "network"),
        ("exec('1')", "exec may not be used"),
        ("def f(:", "line 1: SyntaxError"),
        ("return 1", "SyntaxError"),
    ],
)
def test_tricks_are_refused_with_their_line(code, reason):
    assert reason in refusal(code + STEP, "x.py")


def test_a_file_needs_a_step():
    assert "does not define step" in refusal("import torch", "x.py")


def test_a_key_never_gets_into_a_rank_file(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy-key-for-tests")
    assert "secret" in refusal("# dummy-key-for-tests" + STEP, "x.py")


def test_native_kernels_are_allowed():
    code = """
import ctypes, os, subprocess, tempfile, time
import triton
import triton.language as tl
from torch.utils.cpp_extension import load_inline

library = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "libtorch_cpu.so"))
library.sgemm_.argtypes = [ctypes.c_void_p]
ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object

@triton.jit
def double(x, n: tl.constexpr):
    tl.store(x + tl.arange(0, n), 2 * tl.load(x + tl.arange(0, n)))
"""
    assert refusal(code + STEP, "x.py") is None


@pytest.mark.parametrize("expression", ["1" + " + 1" * 5000, "-" * 10_000 + "1"], ids=["sum", "signs"])
def test_code_that_the_parser_gives_up_on_is_refused(expression):
    assert "nested too deeply" in refusal(f"X = {expression}" + STEP, "x.py")
