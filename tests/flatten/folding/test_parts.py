"""`flatten` keeps a file only if it equals eager, so each one here is proven. Every file counts as long."""

import re
from pathlib import Path

import pytest
import torch

import flatstep
from bench.gate import open_gate
from bench.options import GateOptions
from flatten.control.baseline import flatten
from flatten.folding import sharing
from tests.emulation.cards import EmulatedCard
from tests.emulation.tracing import Flattened
from tests.flatten.folding.unlike_blocks import Net
from tests.rewriting import all_rewrites

MODELS = Path(__file__).with_name("unlike_blocks.py")
PART = 'saved[layer + ":'


@pytest.fixture(autouse=True)
def no_file_is_short(monkeypatch):
    monkeypatch.setattr(sharing, "_SHORT", 0)


def test_what_unlike_blocks_have_in_common_is_printed_once(flattened, monkeypatch):
    source = flattened("cpu", f"{MODELS}:net").sources[0]
    assert source.count("aten.silu.default") == source.count("aten.silu_backward.default") == 1
    assert 'FeedForward_forward(weights, layer + "second.", saved, ' in source
    assert '(weights, "blocks.3.", saved, 0.625, ' in source, "a block's own scale is an argument"
    assert all("  # f32[" in line for line in source.splitlines() if " = FeedForward_" in line)

    monkeypatch.setattr(sharing, "_SHORT", 100_000)
    short = flattened("cpu", f"{MODELS}:net", name="short").sources[0]
    assert PART not in short and "0.625, " not in short and len(source) < len(short) / 2


def test_the_cuts_do_not_move_with_the_batch_size(flattened):
    sources = (flattened("cpu", f"{MODELS}:net", name=f"rows{n}", batch_size=n).sources[0] for n in (6, 1000))
    small, large = (re.findall(r"^def .*", source, re.MULTILINE) for source in sources)
    assert small == large


def test_modules_that_run_twice_keep_their_saved_values_apart(flattened):
    assert PART in flattened("cpu", f"{MODELS}:calls_twice").sources[0]


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cpu", {"ac": "full"}),
        ("cpu_fsdp2", {}),
        pytest.param("cpu_tp2", {}, marks=pytest.mark.slow),
        pytest.param(
            "cpu_fsdp2", {"ac": "selective", "dtype": "bf16", "mixed_precision": True}, marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_parts_keep_the_bits_under_checkpointing_and_on_several_ranks(flattened, target, flags):
    assert flattened(target, f"{MODELS}:net", **flags).sources[0].count("aten.silu_backward.default") == 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("cpu_fsdp2", marks=pytest.mark.exhaustive)])
def test_the_rewrites_reach_into_the_parts_and_keep_the_bits(open_session, tmp_path, target):
    with open_session(target, tmp_path, model=f"{MODELS}:net") as session:
        gate = open_gate(session, GateOptions(promote_runs=1, min_speedup=50))
        files, names = all_rewrites(session, session.read(session.stored.optimized), tmp_path / "log")
        assert {"clean_up", "direct_calls", "fuse_pointwise"} <= set(names)
        assert "aten." not in files.text.partition("def FeedForward_forward")[2].partition("\ndef ")[0]
        gate.measure(files)  # raises unless they equal eager


@pytest.mark.slow
def test_so_do_the_rewrites_for_a_gpu(tmp_path):
    flattened = Flattened(f"{MODELS}:net", "real")
    with EmulatedCard(tmp_path).in_use() as card:
        source = card.rewrite(flattened.source, flattened.on_values(), "clean_up", "recompute", "fuse_kernels")
    assert PART in source and not card.refused and "aten.silu" not in source


def test_a_recorded_models_two_halves_call_parts(open_session, tmp_path, monkeypatch):
    monkeypatch.delenv("FLATSTEP", raising=False)

    def train(prepare):
        torch.manual_seed(0)
        model = prepare(Net())
        for _ in range(8):
            model(torch.randn(6, 5)).square().mean().backward()
        return model

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        expected = train(lambda model: flatstep.attach(model, root=tmp_path))
        with open_session("cpu", tmp_path) as session:
            flatten(session)
            assert PART in session.read(session.stored.flattened).sources[0]
        found = train(lambda model: flatstep.attach(model, root=tmp_path))
    finally:
        torch.set_num_threads(threads)
    assert (flatstep.counts(expected).flat, flatstep.counts(found).flat) == (0, 8)
    assert all(
        ours.grad.equal(theirs.grad) for ours, theirs in zip(found.parameters(), expected.parameters(), strict=True)
    )
