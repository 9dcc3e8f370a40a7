import random
import re
from importlib import import_module

import pytest
import torch

from agent.compiler.program import Program
from agent.edits import apply_reply
from agent.events import Judged, Proposed, Started
from agent.proposal import Context
from agent.rewrites import NotApplicable
from agent.rewrites.proposer import Rewrites
from agent.run_log import RunLog
from bench.gate import open_gate
from bench.options import GateOptions
from bench.result import BYTE_EQUAL, Result
from tests.commands import workload

HEAD = "import torch\n\naten = torch.ops.aten\n\n\n"
GRAPH_REWRITES = ("clean_up", "direct_calls", "fuse_pointwise", "native_driver")


def random_program(chance, dtype):
    """Straight-line code on odd sizes, with broadcasts, strides, aliasing, writes in place and repeats."""
    shape = [chance.choice([1, 2, 3, 5, 8, 17]) for _ in range(3)]
    inputs = [
        torch.randn(shape),
        torch.randn(shape[::-1]).permute(2, 1, 0),
        torch.randn(shape[-1]),
        torch.randn(shape[0], 1, 1),
    ]
    inputs[0].view(-1)[::3], inputs[1][0] = -0.0, 0.0
    inputs = [x.to(dtype) for x in inputs]
    values = dict(zip("abcd", [x.clone() for x in inputs], strict=True))
    calls = []
    while len(calls) < 40:
        x, y = (chance.choice(list(values)[-6:] if chance.random() < 0.7 else list(values)) for _ in range(2))
        size, number = list(values[x].shape), chance.choice([2, -0.5, 1e-5, 0, 3.3])
        dim, other = (chance.randrange(-len(size), len(size)) for _ in range(2))
        step = chance.choice([1, 1, 2])
        padded = [n + 3 * (d == dim % len(size)) for d, n in enumerate(size)]
        call = chance.choice(
            [
                *(f"{op}.Tensor({x}, {y})" for op in ("add", "sub", "mul", "div")),
                *(f"{op}.Scalar({x}, {number})" for op in ("add", "mul", "div", "rsub")),
                *(f"{op}.default({x})" for op in ("neg", "rsqrt", "reciprocal", "clone", "detach", "tanh", "t")),
                f"add.Tensor({x}, {y}, alpha=3)",
                f"add_.Scalar({x}, {number})",
                f"pow.Tensor_Scalar({x}, {chance.choice([1.0, 2, 3, 0.5])})",
                f"threshold_backward.default({x}, {y}, 0)",
                f"sum.dim_IntList({x}, [{dim}], True)",
                f"silu.default({x})",
                f"silu_backward.default({x}, {y})",
                f"mm.default({x}, {y})",
                f"bmm.default({x}, {y})",
                f"select.int({x}, {dim}, -1)",
                f"mean.dim({x}, [{dim}], True)",
                f"_to_copy.default({x}, dtype={chance.choice([dtype, torch.float32])})",
                f"view.default({x}, {chance.choice([size, [-1], size[::-1]])})",
                f"transpose.int({x}, {dim}, {other})",
                f"permute.default({x}, {chance.sample(range(len(size)), len(size))})",
                f"unsqueeze.default({x}, {dim})",
                f"expand.default({x}, {[n if n > 1 else 3 for n in size]})",
                f"slice.Tensor({x}, {dim}, {chance.choice([0, 1, -2])}, {chance.choice([4, 2**63 - 1])}, {step})",
                f"slice_backward.default({x}, {padded}, {dim}, 1, -2, 1)",
                f"cat.default([{x}, {y}], {dim})",
                *calls[-3:],
            ]
        )
        try:
            result = eval(f"torch.ops.aten.{call}", {"torch": torch}, values)
        except (RuntimeError, IndexError):
            continue
        if result.dim() and 0 < result.numel() < 20_000:
            values[f"v{len(calls)}"] = result
            calls.append(call)
    used = set(re.findall(r"v\d+", " ".join(calls)))
    returned = [f"v{n}" for n in range(40) if chance.random() < (0.1 if f"v{n}" in used else 0.8)]
    body = "".join(f"    v{n} = aten.{call}\n" for n, call in enumerate(calls))
    return f"{HEAD}def f(a, b, c, d):\n{body}    return [{', '.join(returned)}]\n", inputs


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


def test_kernels_are_for_cpus():
    with pytest.raises(NotApplicable, match="CPUs"):
        import_module("agent.rewrites.fuse_pointwise").rewrite(Program(HEAD, {}, {}, "cuda"))


def all_rewrites(session, files, folder):
    """`files` after each rewrite that applies, and their names."""
    folder.mkdir()
    log, proposer = RunLog(folder), Rewrites(session)
    stored, choices = session.stored, {"options": GateOptions(), "llm_options": {}, "limits": {}, "nodes": {}}
    facts = {"target": str(stored.target), "name": stored.name, "settings": stored.settings, "digest": files.digest}
    log.append(Started(llm="none", base_url=None, rewrites=True, conditions={}, **choices, **facts))
    while proposal := proposer.propose(Context(files, log, print)):
        files = apply_reply(files, proposal.reply)
        log.append(Proposed(attempt=log.next_number, source=proposal.source, idea=proposal.idea))
        log.append(Judged(attempt=log.next_number, result=Result(verdict="faster", feedback=""), digest=None))
    assert not [event for event in log.events if "failed" in getattr(event, "reason", "")]
    return files, [name for attempt in log.attempts for name in attempt.source.removeprefix("rewrite:").split("+")]


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cpu", {"model": workload("stateful")}),
        ("cpu", {"model": workload("autocast")}),
        ("cpu", {"seq_len": 8, "dtype": "bf16", "ac": "full"}),
        pytest.param("cpu_tp2_fsdp2", {"seq_len": 8}, marks=pytest.mark.slow),
    ],
)
def test_real_files_stay_byte_equal_to_eager_and_folded(open_session, tmp_path, target, flags):
    with open_session(target, tmp_path, **flags) as session:
        gate = open_gate(session, GateOptions(promote_runs=1, min_speedup=50))
        baseline = session.read(session.stored.optimized)
        files, applied = all_rewrites(session, baseline, tmp_path / "run")
        assert applied == ["bucket_gathers", "bucket_reductions"] * ("fsdp" in target) + list(GRAPH_REWRITES)
        assert gate.measure(files).verdict in BYTE_EQUAL
        profile = gate.profile(files)
    for part in ("the floor", "exposed communication", "dispatch overhead", "C++ kernels", "Functions", "  line "):
        assert part in profile
    assert re.search(r"(mm \[\d+, \d+|(matmul|blas) \d+ x \d+).*, [\d.]+ calls, [\d,]+ GFLOPS", profile), profile
    assert len(files.text) < 2 * len(baseline.text)
    assert files.text.count("for i in ") == baseline.text.count("for i in ")
