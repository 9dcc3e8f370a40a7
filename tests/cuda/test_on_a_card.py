"""What no emulation can stand in for: the whole loop, NCCL, the profiler, faults and compute-sanitizer."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.gate import open_gate
from bench.options import GateOptions
from bench.result import BYTE_EQUAL
from bench.worker.safety.cuda_sanitizer import find_sanitizer
from flatten.workers.hardware import first_label
from tests.bench.judging import Judge, rejects
from tests.candidates import slowed, wrapped
from tests.commands import PROJECT, run, workload
from tests.hf_models import write_config
from tests.missing_waits import without_each_wait
from tests.rewriting import all_rewrites
from tests.scripts import assert_the_parallel_example_works

pytestmark = pytest.mark.gpu

OPTIONS = GateOptions(promote_runs=1, min_speedup=50)
TRAINING = Path(__file__).with_name("training.py")
TINY = {"model": "llama3_tiny", "seq_len": 16, "dtype": "bfloat16"}
WILD_KERNEL = """
import runpy
kit = runpy.run_path(__file__.replace("rank0", "kit"))
library = kit["CudaLibrary"]('extern "C" __global__ void wild(float* y) { y[1] = 0; }')
wild = library.kernel("wild", "-> f32[1]", 1, 1)
"""


@pytest.fixture(scope="module")
def label():
    return first_label()


def test_the_loop_from_a_fresh_repository_and_training_on_its_result(label, tmp_path):
    flags = ["--target", label, "--model", "llama3_small", "--dtype", "bfloat16", "--llm", "none", "--json"]
    loop = run("agent.loop", *flags, cwd=tmp_path)
    assert loop.returncode == 0, loop.stderr
    summary = json.loads(loop.stdout)
    assert summary["attempts"] and all(each["verdict"] in BYTE_EQUAL for each in summary["attempts"]), summary
    training = subprocess.run([sys.executable, TRAINING, label], cwd=tmp_path, capture_output=True, text=True)
    assert training.returncode == 0, training.stderr


def test_the_three_commands_of_attach(tmp_path):
    def train():
        flags = ["--device", "cuda", "--dtype", "bfloat16", "--dropout", "0.1", "--steps", "20"]
        command = [sys.executable, PROJECT / "examples/train_gpt.py", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-3:]

    *_, expected = train()
    loop = run("agent.loop", "--llm", "none", "--promote-runs", 1, cwd=tmp_path)
    assert loop.returncode == 0, loop.stderr
    model, optimizer, checksum = train()
    assert "flat=20, eager=0" in model and "flat=19, eager=1" in optimizer and checksum == expected


@pytest.mark.parametrize(
    ("kind", "flags"), [("qwen3", {"dtype": "bfloat16"}), ("gpt2", {"autocast": True}), ("bert", {})], ids=str
)
def test_all_rewrites_keep_eagers_bytes_and_the_result_has_a_profile(open_session, label, tmp_path, kind, flags):
    model = write_config(tmp_path / "config", kind, hidden_size=256, intermediate_size=1024, vocab_size=10_257)
    with open_session(label, tmp_path, model=model, seq_len=256, batch_size=8, **flags) as session:
        gate = open_gate(session, OPTIONS)
        files, applied = all_rewrites(session, session.read(session.stored.optimized), tmp_path / "run")
        assert gate.measure(files).verdict in BYTE_EQUAL
        profile = gate.profile(files).text
    assert {"fuse_cross_entropy", "fuse_kernels", "overlap_weight_gradients"} <= set(applied)
    assert ("cuda_graph" in applied) == (kind != "bert")  # BERT reads its mask on the host
    for pattern in ("matmuls, convolutions", "idle", r"line \d+: fused_.*GB/s", r"line \d+: .*mm\(.*TFLOPS"):
        assert re.search(pattern, profile), profile


@pytest.mark.parametrize("degrees", ["", "_fsdp2", "_tp2"])
def test_a_checkpointed_model_equals_eager_with_a_card_for_each_rank(open_session, label, tmp_path, degrees):
    if degrees and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with open_session(label + degrees, tmp_path, model="llama3_debug", dtype="bf16", ac="full") as session:
        assert open_gate(session, GateOptions()).opening.verdict in BYTE_EQUAL


@pytest.mark.parametrize("degrees", ["fsdp2", "tp2", "tp2_fsdp4"])
def test_ranks_on_one_card_equal_eager_through_nccl(open_session, label, tmp_path, degrees):
    with open_session(f"{label}_{degrees}_onecard", tmp_path, **TINY) as session:
        gate = open_gate(session, OPTIONS)
        assert gate.opening.verdict in BYTE_EQUAL and gate.opening.mfu is None
        assert "This is a test" in gate.opening.feedback
        files, _ = all_rewrites(session, session.read(session.stored.optimized), tmp_path / "run")
        assert gate.measure(files).verdict in BYTE_EQUAL


def test_the_parallel_example_equals_eager_through_nccl(open_session, label, tmp_path):
    if torch.cuda.device_count() > 1:
        pytest.skip("its ranks must share a card: choose one with CUDA_VISIBLE_DEVICES")
    flags, target = "--tp 2 --fsdp 2 --dtype bfloat16", f"{label}_tp2_onecard"
    assert_the_parallel_example_works(open_session, tmp_path, flags, 4, target)


@pytest.mark.parametrize("degrees", ["", "_tp2_onecard", "_fsdp2_onecard"])
def test_the_gate_passes_the_rewritten_file_and_misses_none_of_its_waits(open_session, label, tmp_path, degrees):
    with open_session(label + degrees, tmp_path, **TINY) as session:
        judge = Judge(session)
        files, applied = all_rewrites(session, judge.files, tmp_path / "run")
        assert "overlap_weight_gradients" in applied
        assert judge.source_of(files.sources[0]).verdict in BYTE_EQUAL
        for _, mutant in without_each_wait(files.sources[0]):
            rejects(judge.source_of(mutant), "mismatch", r"(wait is missing|did not wait).*line \d+.*line \d+")


def test_a_kernels_fault_is_put_down_to_its_line(open_session, label, tmp_path):
    with open_session(label, tmp_path, model=workload("stack")) as session:
        judge = Judge(session)
        trap = WILD_KERNEL.replace("y[1] = 0;", "__trap();")  # a page fault could disturb others on a shared card
        rejects(judge("wild()\nreturn plain()", trap), "crash", r"in step: wild\(\)")
        rejects(judge("loss, grads = plain()\nreturn -loss, grads"), "mismatch", "loss")


def test_a_kernel_that_writes_just_past_its_tensor_is_put_down_to_its_line(open_session, label, tmp_path):
    with open_session(label, tmp_path, model=workload("stack")) as session:
        result = Judge(session)("wild()\nreturn plain()", WILD_KERNEL)
    rejects(result, "crash", r"writes past the end of.*line \d+: wild\(\)")


@pytest.mark.skipif(not find_sanitizer(), reason="compute-sanitizer is not installed")
def test_a_race_in_shared_memory_stops_a_promotion(open_session, label, tmp_path):
    race = "__shared__ volatile float s[1]; s[0] = threadIdx.x; y[0] = s[0];"
    setup = WILD_KERNEL.replace("y[1] = 0;", race).replace("1, 1)", "1, 64)")
    with open_session(label, tmp_path, model=workload("stack"), sandbox="off") as session:
        judge = Judge(session)
        candidate = judge.files.carry_over(wrapped(judge.source, "wild()\nreturn plain()", setup))
        result = judge.gate.judge(judge.files.carry_over(slowed(judge.source)), candidate)
    rejects(result, "crash", r"racecheck found a fault.\nAt \w+.py, line \d+")


@pytest.mark.skipif(not find_sanitizer(), reason="compute-sanitizer is not installed")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing_in_the_generated_kernels(tool):
    sanitizer = [find_sanitizer(), "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    sanitizer += ["--kernel-name", "regex=^(fused_|cross_entropy)"]
    chosen = "bfloat16 and (rope or residual or 772 or 25003 or 10257) or keep_their_bytes"
    tests = [sys.executable, "-m", "pytest", "--gpu", "-m", "not gpu and not slow", "-k", chosen, Path(__file__).parent]
    # Without torch's cache each tensor is an allocation of its own, so a step past its end is seen.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    process = subprocess.run([*sanitizer, *tests], env=environment, capture_output=True, text=True)
    assert "Device not supported" not in process.stdout, "compute-sanitizer does not work in this container"
    assert process.returncode == 0, process.stdout[-5000:]
