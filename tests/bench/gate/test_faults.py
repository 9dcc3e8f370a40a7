"""Whatever a candidate does to its process is a verdict, and the next attempt works."""

import pytest

from flatten.workers.causes import cause_in
from tests.bench.judging import BIAS, IMPATIENT, OPTIONS, STATE, rejects

pytestmark = pytest.mark.slow

FAULTS = {
    "an exception": ("weights['nothing']", "crash", r"^Rank 0 raised KeyError.*rank0.py, line \d+, in step: weights"),
    "a segfault": ("import ctypes\nctypes.string_at(0)", "crash", r"SIGSEGV.*rank0.py, line \d+, in step"),
    "os._exit(0)": ("import os\nos._exit(0)", "crash", r"exited \(0\)"),
    "sys.exit(0)": ("import sys\nsys.exit(0)", "crash", "SystemExit"),
    "no results": ("return None", "crash", "must return"),
    "an endless loop": (
        "cache.append(1)\nwhile len(cache) > 1: pass\nreturn plain()",
        "timeout",
        r"1\.5 s.*rank0.py, line",
    ),
    "a flood of output": (
        "cache.append(1)\nwhile len(cache) > 1: print('x' * 9999)\nreturn plain()",
        "timeout",
        r"1\.5 s",
    ),
    "runaway allocation": ("while True: cache.append(torch.ones(8 << 20))", "over_memory", "was stopped"),
    "one vast allocation": ("torch.ones(1 << 50)", "over_memory", "allocate"),
    "a worker's parent killed": ("import os, time\nos.kill(os.getppid(), 9)\ntime.sleep(9)", "crash", "Rank 0"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_costs_one_attempt(judges, name):
    body, verdict, pattern = FAULTS[name]
    judge = judges("cpu", IMPATIENT if verdict == "timeout" else OPTIONS)
    result = judge(body, STATE)
    rejects(result, verdict, pattern)
    assert len(result.feedback) < 5000
    rejects(judge("loss, grads = plain()\nreturn -loss, grads"), "mismatch", "loss")


@pytest.mark.parametrize(
    ("body", "verdict", "pattern"),
    [
        ("if RANK: raise ValueError('mine')\nreturn plain()", "crash", "Rank 1 raised.*mine"),
        ("import os\nif RANK: os.abort()\nreturn plain()", "crash", "Rank 1 was killed by SIGABRT"),
        (
            "cache.append(1)\nif RANK == 0 and len(cache) > 1: dist.recv(torch.ones(1), 1)\nreturn plain()",
            "timeout",
            "Rank 0 was at.*recv",
        ),
    ],
)
def test_a_fault_of_one_rank_is_put_down_to_that_rank(judges, body, verdict, pattern):
    rejects(judges("cpu_fsdp2", IMPATIENT)(body, STATE), verdict, pattern)


def test_a_rank_that_skips_a_collective(judges):
    judge = judges("cpu_fsdp2", IMPATIENT)
    body = "cache.append(1)\nif RANK == 0 or len(cache) < 3: dist.all_reduce(torch.ones(99))\nreturn plain()"
    assert judge(body, STATE).verdict in ("timeout", "crash")
    rejects(judge("loss, grads = plain()\nreturn -loss, grads"), "mismatch", "loss")


def test_a_failed_build_gives_the_compilers_words(judges):
    judge = judges("cpu")
    setup = f"import runpy\nrunpy.run_path(__file__.replace('rank0', 'kit'))['Library']('int x = {BIAS};')"
    rejects(judge("return plain()", setup), "crash", "compiler failed.*blocks")


@pytest.mark.parametrize(
    ("when_blocking", "pattern"),
    [
        ("raise torch.AcceleratorError('the kernel')", "the kernel.*line .*second run with blocking launches"),
        ("return plain()", "a later line.*did not happen, which suggests a race"),
    ],
)
def test_a_fault_of_the_gpu_is_run_again_with_blocking_launches(judges, when_blocking, pattern):
    body = f"import os\nif os.environ.get('CUDA_LAUNCH_BLOCKING'): {when_blocking}\n"
    rejects(judges("cpu")(body + "raise torch.AcceleratorError('a later line')"), "crash", pattern)


@pytest.mark.parametrize(
    "text",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "torch.AcceleratorError: CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 6291456 bytes",
        "Triton Error [CUDA]: out of memory",
        "cuModuleLoadData failed: CUDA_ERROR_OUT_OF_MEMORY",
    ],
)
def test_each_librarys_words_for_a_full_device_are_known(text):
    assert cause_in(text) == "memory"


def test_a_kernel_that_asks_for_too_much_shared_memory_is_no_full_device():
    assert not cause_in("OutOfResources: out of resource: shared memory, Required: 262144")
