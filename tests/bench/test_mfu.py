import time
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

from bench.mfu import choose_peak, mfu_percent, published_peak_tflops, tflops
from flatstep.files.presets import PRESETS
from flatstep.workloads.models.llama import llama_workload
from flatten.control.baseline import flatten
from flatten.tracing.flop_counting import FlopCounter, compute_dtype
from flatten.workers import cpu_peak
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
    import transformers

    from flatstep.workloads.models.hf import step_flops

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
    from flatstep.workloads.models.flops import flops_per_token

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


def test_a_table_of_positions_counts_for_nothing():
    import transformers

    from flatstep.workloads.models.hf import step_flops

    with torch.device("meta"):
        short, long = (transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=n)) for n in (8, 1024))
    # GPT-2 has 124,439,808 parameters with its 1,024 positions, and its head shares the embedding.
    per_token = 6 * (124_439_808 - 1024 * 768) + 12 * 12 * 768 * 8
    assert step_flops(short, seq_len=8, batch_size=1) == step_flops(long, seq_len=8, batch_size=1) == 8 * per_token


@pytest.mark.parametrize("input_needs_grad", [False, True])
@pytest.mark.parametrize(
    ("kind", "groups", "places"), [(nn.Conv2d, 1, 64), (nn.Conv2d, 8, 64), (nn.ConvTranspose2d, 4, 100)]
)
def test_each_gradient_of_a_convolution_counts_as_its_forward_pass(kind, groups, places, input_needs_grad):
    layer = kind(8, 16, 3, groups=groups)
    with FlopCounter() as counter:
        layer(torch.rand(2, 8, 10, 10, requires_grad=input_needs_grad)).sum().backward()
    assert counter.by_dtype.total() == (2 + input_needs_grad) * 2 * 2 * places * layer.weight.numel()


@pytest.mark.parametrize(("narrow", "expected"), [(40, torch.bfloat16), (1, torch.float32)])
def test_a_step_that_mixes_dtypes_is_held_against_the_faster_peak(narrow, expected):
    assert compute_dtype(Counter({torch.float32: 60, torch.bfloat16: narrow}), torch.float64) == expected


@pytest.fixture
def core_rate(monkeypatch, tmp_path):
    """Set what the next measurement of a core finds, in a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def set_rate(flops):
        monkeypatch.setattr(cpu_peak, "_best_rate", lambda _: flops)
        cpu_peak._core_flops.cache_clear()

    yield set_rate
    cpu_peak._core_flops.cache_clear()


def test_a_machine_keeps_its_highest_rate(core_rate):
    for rate, peak in [(5e10, 0.05), (1e11, 0.1), (5e10, 0.1), (1.01e11, 0.1)]:
        core_rate(rate)
        assert cpu_peak.cpu_peak_tflops("float32", threads=1, ranks=1) == peak


@pytest.mark.parametrize(("threads", "ranks", "peak"), [(2, 1, 0.2), (8, 1, 0.4), (1, 4, 0.1), (1, 8, 0.05)])
def test_ranks_and_threads_share_the_physical_cores(core_rate, monkeypatch, threads, ranks, peak):
    core_rate(1e11)
    monkeypatch.setattr(cpu_peak.os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(cpu_peak.psutil, "cpu_count", lambda logical: 8 if logical else 4)
    assert cpu_peak.cpu_peak_tflops("float32", threads, ranks) == peak


@pytest.mark.parametrize(("flags", "factor"), [("avx2", 1), ("avx512_bf16", 2), ("avx512_bf16 amx_bf16", 16)])
def test_bfloat16_has_the_peak_of_the_best_instructions_for_it(flags, factor):
    assert (cpu_peak.dtype_factor("bfloat16", flags.split()), cpu_peak.dtype_factor("float32", flags)) == (factor, 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_neither_a_matmul_nor_a_convolution_beats_the_cpus_peak(dtype):
    matrix, image, weight = (
        torch.rand(shape, dtype=getattr(torch, dtype)) for shape in [(256, 256), (1, 128, 18, 18), (64, 128, 3, 3)]
    )
    image, weight = (each.contiguous(memory_format=torch.channels_last) for each in (image, weight))
    kernels = [(lambda: matrix @ matrix, 2 * 256**3), (lambda: torch.conv2d(image, weight), 2 * 256 * weight.numel())]
    rates, peaks = [], []
    for kernel, flops in kernels * 3:  # in turn, so that both meet the machine's best moments
        cpu_peak._core_flops.cache_clear()
        peaks.append(cpu_peak.cpu_peak_tflops(dtype, torch.get_num_threads(), ranks=1))
        for _ in range(3):
            start = time.perf_counter()
            kernel()
            rates.append(tflops(flops, time.perf_counter() - start))
    assert max(rates) < max(peaks)


def test_a_stored_matmul_rate_gives_way_to_the_cpus_peak(open_session, tmp_path, core_rate):
    with open_session("cpu", tmp_path, model=workload("stack")) as session:
        flatten(session)
        stored = session.manifest(session.stored.flattened).model_copy(update={"measured_peak_tflops": 0.04})
    core_rate(1e15)
    assert choose_peak(stored, stored.conditions["device"], None) == (1000, "measured")
    assert choose_peak(stored, stored.conditions["device"], 3.0) == (3, "set")
    assert choose_peak(stored, "another CPU", None) is None


def test_a_rank_under_tp_has_its_share_of_the_models_flops(open_session, tmp_path):
    with open_session("cpu_tp2", tmp_path, seq_len=8) as session:
        flatten(session)
        whole = llama_workload(PRESETS["llama3_tiny"].config, seq_len=8, batch_size=2).flops
        assert session.manifest(session.stored.flattened).flops_per_rank == whole / 2
