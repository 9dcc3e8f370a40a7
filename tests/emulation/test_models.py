"""Whole steps, flattened into a GPU's ops and taken through its rewrites."""

import re
from dataclasses import replace
from importlib import import_module
from unittest import mock

import pytest

from agent.compiler.program import Program
from agent.rewrites import cuda_graph, rewrites_for
from flatstep.files.presets import DEFAULTS, PRESETS
from flatstep.files.target import Target
from tests.commands import PROJECT
from tests.emulation.cards import EmulatedCard, FakeCard
from tests.emulation.tracing import Flattened, alone_in_a_group
from tests.hf_models import write_config

SIDE_STREAM = "overlap_weight_gradients"
REWRITES = [name for name in rewrites_for(Target("h100-sm90")) if name not in ("cuda_graph", SIDE_STREAM)]
FUSED_AWAY = r"\.(_log_softmax|silu|neg|cat|slice_backward|rsqrt|pow|tanh|native_layer_norm|_fused_rms_norm)[.(]"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def shallow_presets():
    """At their own sizes otherwise. Layers share their code, so three stand for all."""
    return mock.patch.dict(PRESETS, {key: replace(p, config=replace(p.config, layers=3)) for key, p in PRESETS.items()})


def python_of(source):
    return source[source.index("\ndef ") :]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("qwen3", {"dtype": "bfloat16"}),
        slow("llama", {"dtype": "bfloat16", "ac": "full"}),
        slow("gpt2", {"autocast": True}),
        slow("llama3_tiny", {"dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_a_small_model_keeps_its_bytes_and_can_be_captured(tmp_path, kind, flags):
    changes = {"use_cache": False, "attn_pdrop": 0.0}  # the host has no attention with dropout
    model = kind if kind in PRESETS else write_config(tmp_path / "config", kind, **changes)
    flattened = Flattened(model, seq_len=8, batch_size=2, **flags)
    with EmulatedCard(tmp_path).in_use() as card:
        source = card.rewrite(flattened.source, flattened.on_values(), *REWRITES, SIDE_STREAM)
    assert "= start_on_side_stream(" in source
    assert not card.refused and not re.findall(FUSED_AWAY, python_of(source))
    assert "CUDAGraph" in cuda_graph.rewrite(Program(source, {}, {}, "cuda"))


@pytest.mark.slow
def test_a_preset_whose_sizes_depend_on_the_data_is_fused_on_real_values(tmp_path):
    flattened = Flattened("moe_tiny", "symbolic", seq_len=8)
    with EmulatedCard(tmp_path).in_use() as card:
        source = card.rewrite(flattened.source, flattened.on_values(), *REWRITES)
    assert not card.refused and "fused_softmax" in source


@pytest.mark.parametrize("name", [n if n == "llama3_1b" else slow(n) for n in DEFAULTS if n != "moe_tiny"])
def test_each_presets_kernels_compile_for_sm_90(tmp_path, name):
    with shallow_presets():
        flattened = Flattened(name)
    with FakeCard(tmp_path).in_use() as card:
        source = card.rewrite(flattened.source, flattened.on_fakes(), *REWRITES)
    if name in PRESETS:
        assert not re.findall(FUSED_AWAY, python_of(source))
    if name in PRESETS and DEFAULTS[name]["dtype"] == "bfloat16":
        assert not re.findall(rf"f32\[[\d, ]+{PRESETS[name].config.vocab_size}\]", source), "float32 logits"
        assert card.peak_bytes[-1] < card.peak_bytes[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3_1b", pytest.param("qwen3_0.6b", marks=pytest.mark.exhaustive)])
def test_the_tensors_of_a_step_take_a_quarter_less_than_eagers(tmp_path, name):
    flattened = Flattened(name)
    with FakeCard(tmp_path).in_use() as card:
        card.rewrite(flattened.source, flattened.on_fakes(), "recompute", "fuse_cross_entropy", "fuse_kernels")
    assert card.peak_bytes[-1] < 0.75 * card.peak_bytes[0]


@pytest.mark.slow
def test_the_8b_under_tp_and_fsdp_is_fused_between_its_collectives(tmp_path):
    with alone_in_a_group(), shallow_presets(), FakeCard(tmp_path).in_use() as card:
        flattened = Flattened("llama3_8b", target="h100-sm90_tp2_fsdp4")
        names = ["overlap_collectives", *REWRITES, "delay_waits", SIDE_STREAM]
        source = card.rewrite(flattened.source, flattened.on_fakes(), *names)
    assert "= start_on_side_stream(" in source
    assert not re.findall(FUSED_AWAY, python_of(source[source.index("\ndef before_layers_forward") :]))
    assert card.peak_bytes[-1] < card.peak_bytes[0]
    assert "CUDAGraph" in cuda_graph.rewrite(Program(source, {}, {}, "cuda"))


@pytest.mark.slow
@pytest.mark.parametrize("row", ["llama3_8b_4_layers", "gpt2", pytest.param("smollm2", marks=pytest.mark.exhaustive)])
def test_the_other_rows_of_the_benchmark_fuse_and_can_be_captured(tmp_path, monkeypatch, row):
    monkeypatch.syspath_prepend(PROJECT / "benchmarks")
    flattened = Flattened(**import_module("gpu_speedups").flags_of(row, tmp_path))
    with FakeCard(tmp_path).in_use() as card:
        source = card.rewrite(flattened.source, flattened.on_fakes(), *REWRITES)
    assert not re.findall(FUSED_AWAY, python_of(source)) and card.peak_bytes[-1] < card.peak_bytes[0]
    assert "CUDAGraph" in cuda_graph.rewrite(Program(source, {}, {}, "cuda"))
