"""`flatten` keeps a trace only if the written files equal eager, so each success here is such a proof."""

import json
import subprocess
import sys

import pytest
import torch

from flatten.baseline import ensure_baseline, flatten
from flatten.errors import FlatstepError
from flatten.rank_files import CONSTANTS_END
from tests.commands import git, snapshot, workload


@pytest.fixture
def flattened(open_session, tmp_path):
    def flattened(target, model, **flags):
        with open_session(target, tmp_path, model=model, **flags) as session:
            flatten(session)
            files = session.read(session.stored.flattened)
            assert files == session.read(session.stored.optimized)
            assert git(tmp_path, "status", "--porcelain", "targets") == ""
            return files

    return flattened


def test_layers_fold_into_one_forward_and_one_backward(flattened):
    source = flattened("cpu", "llama3_tiny").sources[0]
    assert source.count("def layers_") == 2
    assert "for i in range(4):" in source and "for i in reversed(range(4)):" in source
    assert 'weights[layer + "attention.wq.weight"]  # f32[64, 64]' in source
    assert "strides [1, 64]" in source


def test_ten_times_the_layers_do_not_grow_the_file(flattened):
    shallow, deep = (flattened("cpu", workload(name)).sources[0] for name in ("stack", "deep_stack"))
    assert len(deep) < 1.05 * len(shallow)


@pytest.mark.parametrize("name", ["stateful", "tied_frozen_and_unused", "autocast", "convolutions", "lstm"])
def test_what_models_ordinarily_do_keeps_its_bits(flattened, name):
    assert "def step(" in flattened("cpu", workload(name)).sources[0]


@pytest.mark.parametrize("flags", [{"dtype": "bf16"}, {"threads": 2}, {"batch_size": 3}])
def test_settings_reach_the_trace(flattened, flags):
    files = flattened("cpu", workload("stack"), **flags)
    manifest = json.loads(files.support[f"{files.name}_manifest.json"])
    assert manifest["conditions"]["threads"] == flags.get("threads", 1)
    assert manifest["batch"]["x"][:2] == [
        "bfloat16" if "dtype" in flags else "float32",
        [flags.get("batch_size", 6), 5],
    ]


def test_checkpointing_saves_less_for_backward(flattened):
    def saved(ac):
        source = flattened("cpu", "llama3_tiny", name=ac, ac=ac, seq_len=8).sources[0]
        return next(line for line in source.splitlines() if "saved[layer] =" in line).count(",") + 1

    assert saved("full") == 1 < saved("selective") < saved("none")


def test_the_folder_runs_without_flatstep(flattened, tmp_path):
    files = flattened("cpu", workload("constants"))
    assert f"{files.name}_constants.pt" in files.support
    program = f"""
import json, sys, torch
sys.modules["flatten"] = None
import {files.name}_rank0 as rank_file
manifest = json.load(open("{files.name}_manifest.json"))
weights, batch = ({{k: torch.rand(v[1]) for k, v in manifest[part].items()}} for part in ("params", "batch"))
loss, grads = rank_file.step(weights, batch, torch.ones(()), {{}})
print(bool(loss.isfinite()), sorted(grads), grads["a"].data_ptr() != grads["b"].data_ptr())
"""
    folder = tmp_path / "targets/cpu/optimized_models"
    result = subprocess.run([sys.executable, "-B", "-c", program], cwd=folder, capture_output=True, text=True)
    assert result.stdout.strip() == "True ['a', 'b', 'inf.bias', 'inf.weight'] True", result.stderr


@pytest.mark.parametrize("target", ["cpu_fsdp3", "cpu_fsdp4"])
def test_fsdp_packs_as_fully_shard_does_where_the_packing_shows(flattened, target):
    source = flattened(target, workload("odd_sizes")).sources[0]
    assert source.count("unshard(layer, ") == 2, "each layer is gathered in forward, and again in backward"


def test_embeddings_beside_the_layers_are_no_blocks(flattened):
    source = flattened("cpu_fsdp2", workload("tied_gpt")).sources[0]
    assert 'UNITS |= {f"parts.h.{i}.": H_SHAPES for i in range(2)}' in source and source.count("UNITS |=") == 1


def test_fsdp_with_mixed_precision_and_checkpointing(flattened, tmp_path):
    (tmp_path / "targets/cpu_fsdp3").mkdir(parents=True)
    settings = 'model = "llama3_tiny"\nseq_len = 8\ndtype = "bfloat16"\nmixed_precision = true\nac = "full"\n'
    (tmp_path / "targets/cpu_fsdp3/mixed.toml").write_text(settings)
    assert ".to(torch.bfloat16)" in flattened("cpu_fsdp3", "mixed").sources[0]


@pytest.mark.parametrize("target", ["cpu_tp2", "cpu_tp2_fsdp2"])
def test_ranks_differ_in_their_constants_alone(flattened, target):
    sources = flattened(target, "llama3_tiny", seq_len=8).sources
    heads, bodies = zip(*(source.split(CONSTANTS_END) for source in sources), strict=True)
    assert len(set(bodies)) == 1 and len(set(heads)) == len(sources)
    assert " = 256\n" in heads[1], "rank 1 has the second half of the vocabulary"
    assert 'groups["tp"]' in bodies[0]


@pytest.mark.parametrize(("target", "kind"), [("cpu", "llama"), ("cpu", "gpt2"), ("cpu_tp2", "llama")])
def test_hugging_face_models_flatten_from_a_config(flattened, tmp_path, target, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 50}
    sizes |= {"intermediate_size": 24, "num_key_value_heads": 2, "tie_word_embeddings": True}
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text(json.dumps({"model_type": kind, **sizes}))
    assert "in reversed(range(" in flattened(target, f"hf:{tmp_path / 'tiny'}", seq_len=8).sources[0]


@pytest.mark.parametrize(
    ("target", "name", "message"),
    [
        ("cpu", "reads_an_item", r"workloads.py, line \d+ reads a value"),
        ("cpu", "reads_a_list", r"workloads.py, line \d+ reads a value"),
        ("cpu", "counts_nonzeros", r"workloads.py, line \d+ reads a value"),
        ("cpu", "keeps_state_in_python", "does not repeat itself"),
        ("cpu", "not_repeatable", "does not repeat itself"),
        ("cpu", "draws_in_python", "Python's or numpy's random generator"),
        ("cpu", "outside_parameter", "not in the Workload's model"),
        ("cpu", "not_finite", "the loss is not finite"),
        ("cpu", "all_zero", "every gradient is zero"),
        ("cpu", "vector_loss", "scalar"),
        ("cpu", "raises", r"no such checkpoint\nworkloads.py, line \d+, in raises"),
        ("cpu", "no_workload", "must return a flatten.Workload"),
        ("cpu", "stak", "no function stak. Did you mean stack"),
        ("cpu_tp2", "odd_sizes", "needs a tensor-parallel plan"),
        ("cpu_fsdp2", "tied_frozen_and_unused", "`blocks` that share nothing"),
        ("cpu_fsdp2", "ranks_differ", "Ranks 0 and 1 run different ops"),
    ],
)
def test_what_cannot_be_proven_is_refused_and_leaves_no_file(flattened, tmp_path, target, name, message):
    with pytest.raises(FlatstepError, match=message):
        flattened(target, workload(name))
    assert not (tmp_path / "targets").exists()


def test_flattening_again_never_destroys_optimized_files(open_session, tmp_path):
    with open_session("cpu", tmp_path, model=workload("stack")) as session:
        first = flatten(session)
        assert flatten(session) == first, "nothing changed, so there is no new commit"
        optimized = session.stored.optimized
        file = optimized / "workloads_stack_rank0.py"
        file.write_text(file.read_text() + "# an edit\n")
        before = snapshot(optimized)
        flatten(session)
        assert snapshot(optimized) == before
    with open_session("cpu", tmp_path, batch_size=2) as session:
        with pytest.raises(FlatstepError, match=r"other settings \(batch_size: None -> 2\)"):
            ensure_baseline(session)
        assert snapshot(optimized) == before
        flatten(session, restart=True)
        assert snapshot(session.stored.folder / "superseded/workloads_stack_1") == before
        assert "f32[2, 5]" in file.read_text()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("degrees", ["", "_fsdp2", "_tp2"])
def test_the_cuda_path(open_session, tmp_path, degrees):
    from bench.gate import open_gate
    from bench.options import GateOptions
    from bench.result import BYTE_EQUAL
    from flatten.hardware import name_words

    if degrees and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    label = f"{name_words(torch.cuda.get_device_name())[-1]}-sm{''.join(map(str, torch.cuda.get_device_capability()))}"
    with open_session(label + degrees, tmp_path, model="llama3_debug", dtype="bf16", ac="full") as session:
        assert open_gate(session, GateOptions()).opening.verdict in BYTE_EQUAL
