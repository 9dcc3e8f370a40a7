from dataclasses import replace

import pytest

from bench.mfu import mfu_percent, published_peak_tflops, tflops
from flatten.config.presets import PRESETS
from flatten.control.baseline import flatten
from flatten.models.llama import llama_workload
from tests.commands import workload

LLAMA3_8B = PRESETS["llama3_8b"].config
H100 = published_peak_tflops("NVIDIA H100 80GB HBM3", "bfloat16")


def test_llama3_8b_has_its_published_size_and_flops():
    work = llama_workload(LLAMA3_8B, seq_len=8192, batch_size=1)
    assert sum(param.numel() for param in work.model.parameters()) == 8_030_261_248
    assert work.flops / 8192 == 57_914_449_920


def test_llama3_8b_at_tp2_has_its_published_mfu():
    per_rank = llama_workload(LLAMA3_8B, seq_len=8192, batch_size=1).flops / 2
    assert round(tflops(per_rank, 0.91011), 2) == 260.65
    assert round(mfu_percent(per_rank, 0.91011, H100), 2) == 26.35


def test_qwen3_8b_has_its_published_mfu():
    import torch
    import transformers

    from flatten.models.hf import step_flops

    sizes = {"hidden_size": 4096, "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(**sizes, head_dim=128, intermediate_size=12_288, vocab_size=151_936)
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(config)
    per_token = step_flops(model, seq_len=2048, batch_size=1) / 2048
    assert round(mfu_percent(per_token * 63_580 / 8, 1.0, H100), 2) == 39.40


@pytest.mark.parametrize(("preset", "count"), [("llama3_1b", 1_235_814_400), ("qwen3_0.6b", 596_049_920)])
def test_the_presets_for_one_card_have_their_published_sizes(preset, count):
    model = llama_workload(PRESETS[preset].config, seq_len=8, batch_size=1).model
    assert sum(param.numel() for param in model.parameters()) == count


def test_a_tied_embedding_counts_once():
    from flatten.models.flops import flops_per_token

    model = llama_workload(replace(LLAMA3_8B, layers=1), seq_len=8, batch_size=1).model
    sizes = {"embedding": model.tok_embeddings.weight, "layers": 1, "heads": 32, "head_dim": 128, "seq_len": 8}
    untied = flops_per_token(model, **sizes)
    model.output.weight = model.tok_embeddings.weight
    assert flops_per_token(model, **sizes) == untied


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H100", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("GRID A100-3-20C", None),
        ("NVIDIA H20", 148),
        ("NVIDIA H200", 989),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA GB200", 2500),
        ("NVIDIA L4", None),
        ("AMD EPYC", None),
    ],
)
def test_a_peak_is_published_for_known_cards_alone(name, peak):
    assert published_peak_tflops(name, "bfloat16") == peak
    assert published_peak_tflops(name, "float32") is None


@pytest.mark.parametrize(("target", "ac"), [("cpu", "none"), ("cpu", "full"), ("cpu_tp2", "none")])
def test_other_models_have_their_ops_counted_per_device_without_recomputation(open_session, tmp_path, target, ac):
    with open_session(target, tmp_path, model=workload("stack"), ac=ac) as session:
        flatten(session)
        blocks, head, embed = 3 * 2 * 12 * 20 / session.stored.target.tp, 12 * 2, 5 * 12
        # Six FLOPs for each weight and row; four where the input needs no gradient.
        assert session.manifest(session.stored.flattened).flops_per_rank == 6 * (6 * (blocks + head) + 4 * embed)


def test_a_rank_under_tp_has_its_share_of_the_models_flops(open_session, tmp_path):
    with open_session("cpu_tp2", tmp_path, seq_len=8) as session:
        flatten(session)
        whole = llama_workload(PRESETS["llama3_tiny"].config, seq_len=8, batch_size=2).flops
        assert session.manifest(session.stored.flattened).flops_per_rank == whole / 2
