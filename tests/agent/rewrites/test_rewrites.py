import random
import re
from importlib import import_module

import pytest
import torch

from agent.compiler.program import Program
from agent.proposers.built_in import run_rewrite
from agent.rewrites import NotApplicable
from bench.gate import open_gate
from bench.options import GateOptions
from flatten.control.baseline import flatten
from tests.commands import workload
from tests.eager_bits import differences_from_eager
from tests.random_programs import HEAD, random_program
from tests.rewriting import all_rewrites

GRAPH_REWRITES = ("clean_up", "direct_calls", "fuse_pointwise", "native_driver")


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_keep_their_bytes(rewrite, seed):
    torch.manual_seed(seed)
    chance = random.Random(seed)
    source, inputs = random_program(chance, [torch.float32, torch.bfloat16, torch.float64][seed % 3])
    assert rewrite(source, inputs, *chance.sample(GRAPH_REWRITES, 4)) != source


def test_clean_up_drops_what_does_nothing_and_keeps_comments(rewrite):
    source = HEAD + (
        "def f(x):\n"
        "    # a note\n"
        "    a = aten.t.default(x)\n"
        "    b = aten.t.default(a); del a\n"
        "    c = aten.detach.default(b); del b\n"
        "    d = aten.sin.default(c)  # f32[2, 3]\n"
        "    e = aten.sin.default(c)\n"
        "    dead = aten.cos.default(c); del c, dead\n"
        "    noise = aten.rand_like.default(x); del noise\n"
        "    y = aten.mul.Tensor(d, e); del d, e\n"
        "    return [y]\n"
    )
    assert rewrite(source, [torch.randn(2, 3)], "clean_up") == HEAD + (
        "def f(x):\n"
        "    # a note\n"
        "    d = aten.sin.default(x)  # f32[2, 3]\n"
        "    noise = aten.rand_like.default(x); del noise\n"
        "    y = aten.mul.Tensor(d, d); del d\n"
        "    return [y]\n"
    )


def test_direct_calls_keep_a_list_that_keywords_follow(rewrite):
    source = HEAD + "def f(x):\n    y = aten.new_zeros.default(x, [2, 3], dtype=torch.float64)\n    return [y]\n"
    assert "[2, 3], dtype" in rewrite(source, [torch.randn(4)], "direct_calls")


@pytest.mark.slow
def test_direct_calls_apply_to_a_file_that_selects_by_mask(open_session, tmp_path):
    with open_session("cpu", tmp_path, model=workload("selects_by_mask")) as session:
        flatten(session)
        baseline = session.read(session.stored.optimized)
        text = run_rewrite(session, baseline, "direct_calls", {})
    assert re.search(r"new_zeros.*\[54, 2\], dtype=", text)
    assert "aten.mm." in baseline.text and "aten.mm." not in text


def test_a_chain_with_a_cat_becomes_one_kernel(rewrite):
    source = HEAD + (
        "def f(x, cos):\n"
        "    high = aten.slice.Tensor(x, 1, 4)\n"
        "    minus = aten.neg.default(high)\n"
        "    low = aten.slice.Tensor(x, 1, 0, 4)\n"
        "    both = aten.cat.default([minus, low], -1)\n"
        "    y = torch.mul(both, cos)\n"
        "    return [y]\n"
    )
    fused = rewrite(source, [torch.randn(3, 8), torch.randn(8)], "fuse_pointwise")
    assert fused.endswith("def f(x, cos):\n    y = fused_neg_cat_mul(x, cos)  # f32[3, 8]\n    return [y]\n")


def test_what_a_model_wrote_is_left_alone(rewrite):
    looped = "def g(x):\n    for _ in range(2):\n        x = aten.detach.default(x)\n    return x\n"
    source = HEAD + looped + (
        "\n\ndef f(x):\n"
        "    a = aten.neg.default(x)\n"
        "    pointer = a.data_ptr()\n"
        "    x.numpy().fill(1)  # writes to x\n"
        "    b = aten.neg.default(x)\n"
        "    c = aten.mul.Tensor(a, b)\n"
        "    d = g(c)\n"
        "    del a\n"
        "    return [d]\n"
    )  # fmt: skip
    rewritten = rewrite(source, [torch.randn(4)], *GRAPH_REWRITES)
    for part in (looped, "x.numpy().fill(1)  # writes to x", "    d = g(c)\n    del a\n"):
        assert part in rewritten


def test_a_check_is_dropped_only_if_it_follows_from_no_input(rewrite):
    source = HEAD + (
        "def expect(found, traced, where):\n    assert found == traced\n\n\n"
        "def f(x):\n"
        "    positions = aten.arange.default(4)\n"
        "    last = aten.max.default(positions)\n"
        "    number = aten._local_scalar_dense.default(last)\n"
        "    expect(number, 3, 'settled')\n"
        "    largest = aten.max.default(x)\n"
        "    value = aten._local_scalar_dense.default(largest)\n"
        "    expect(value, 1, 'of the batch')\n"
        "    return [largest]\n"
    )
    cleaned = rewrite(source, [torch.ones(4)], "clean_up")
    assert "arange" not in cleaned and "of the batch" in cleaned


@pytest.mark.parametrize(
    ("name", "device", "reason"),
    [("fuse_pointwise", "cuda", "CPUs"), *((name, "cpu", "CUDA") for name in ("fuse_kernels", "recompute"))],
)
def test_a_rewrite_for_another_device_says_so(name, device, reason):
    with pytest.raises(NotApplicable, match=reason):
        import_module(f"agent.rewrites.{name}").rewrite(Program(HEAD, {}, {}, device))


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cpu", {"model": workload("stateful")}),
        ("cpu", {"model": workload("autocast")}),
        pytest.param("cpu", {"seq_len": 8, "dtype": "bf16", "ac": "full"}, marks=pytest.mark.slow),
        pytest.param("cpu_tp2_fsdp2", {"seq_len": 8}, marks=pytest.mark.exhaustive),
    ],
)
def test_real_files_stay_byte_equal_to_eager_and_folded(open_session, tmp_path, target, flags):
    with open_session(target, tmp_path, **flags) as session:
        gate = open_gate(session, GateOptions(promote_runs=1, min_speedup=50))
        baseline = session.read(session.stored.optimized)
        files, applied = all_rewrites(session, baseline, tmp_path / "run")
        in_parallel = ["bucket_gathers", "bucket_reductions", *GRAPH_REWRITES[:-1], "delay_waits", GRAPH_REWRITES[-1]]
        assert applied == (in_parallel if "fsdp" in target else list(GRAPH_REWRITES))
        gate.measure(files)  # raises unless they equal eager
        profile = gate.profile(files).text
        files.write(session.stored.optimized)
    if target == "cpu":
        assert not differences_from_eager(tmp_path)
    for part in (
        "matmuls, convolutions",
        "exposed communication",
        "dispatch overhead",
        "C++ kernels",
        "Functions",
        "  line ",
    ):
        assert part in profile
    assert re.search(r"(mm \[\d+, \d+|(matmul|blas) \d+ x \d+).*, [\d.]+ calls, [\d,]+ GFLOPS", profile), profile
    assert len(files.text) < 2 * len(baseline.text)
    assert files.text.count("for i in ") == baseline.text.count("for i in ")
