"""`flatten` keeps a trace only if the written files equal eager, so each success here is such a proof."""

import json
import subprocess
import sys

import pytest

from flatstep.errors import FlatstepError
from flatten.control.baseline import ensure_baseline, flatten
from tests.commands import snapshot, workload
from tests.eager_bits import differences_from_eager

ORDINARY = ["stateful", "tied_frozen_and_unused", "autocast", "convolutions", "lstm", "complex_rope"]
ORDINARY += ["checkpoints_itself", "unused_draw"]
LINE = r"workloads.py, line \d+"


def test_layers_fold_into_one_forward_and_one_backward(flattened):
    source = flattened("cpu", "llama3_tiny").sources[0]
    assert source.count("def layers_") == 2
    assert "for i in range(4):" in source and "for i in reversed(range(4)):" in source
    assert 'weights[layer + "attention.wq.weight"]  # f32[64, 64]' in source
    assert "strides [1, 64]" in source


def test_ten_times_the_layers_do_not_grow_the_file(flattened):
    shallow, deep = (flattened("cpu", workload(name)).sources[0] for name in ("stack", "deep_stack"))
    assert len(deep) < 1.05 * len(shallow)


@pytest.mark.parametrize("name", ORDINARY)
def test_what_models_ordinarily_do_keeps_its_bits(flattened, tmp_path, name):
    flattened("cpu", workload(name))
    assert not differences_from_eager(tmp_path)


def test_the_tests_own_comparison_sees_a_wrong_file(open_flattened, tmp_path):
    with open_flattened("cpu", tmp_path, model=workload("stack")) as session:
        files = session.read(session.stored.optimized)
    files.carry_over(files.sources[0].replace("return loss,", "return -loss,")).write(session.stored.optimized)
    assert differences_from_eager(tmp_path) == ["loss 1", "loss 2"]


@pytest.mark.parametrize(
    "flags", [{"dtype": "bf16"}, pytest.param({"threads": 2}, marks=pytest.mark.slow), {"batch_size": 3}]
)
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


@pytest.mark.parametrize("ac", ["full", "selective"])
def test_checkpointing_draws_the_same_dropout_masks_again(flattened, ac):
    source = flattened("cpu", workload("dropout"), ac=ac).sources[0]
    assert "torch.set_rng_state(" in source and source.count("def blocks_forward") == 1


@pytest.mark.slow
def test_the_user_names_the_ops_that_selective_checkpointing_saves(flattened):
    def recomputed(name, ops):
        source = flattened("cpu", "llama3_tiny", name=name, ac="selective", ac_save=ops, seq_len=8).sources[0]
        backward = source.partition("def layers_backward")[2]
        assert "rng_state" not in source, "the model draws nothing"
        return {
            op for op in ("silu", "_scaled_dot_product_flash_attention_for_cpu") if f"aten.{op}.default" in backward
        }

    assert recomputed("a", ["attention"]) == {"silu"}
    assert recomputed("b", "mm, aten.silu.default") == {"_scaled_dot_product_flash_attention_for_cpu"}
    with pytest.raises(FlatstepError, match="Did you mean silu"):
        recomputed("c", ["sillu"])


def test_autocast_is_a_setting(flattened):
    source = flattened("cpu", "llama3_tiny", autocast=True, seq_len=8).sources[0]
    assert "dtype=torch.bfloat16" in source and 'wq.weight"]  # f32' in source


def test_buffers_that_are_assigned_are_updated_and_their_layers_fold(flattened):
    source = flattened("cpu", workload("assigns_buffers")).sources[0]
    assert "aten.copy_.default(average" in source and "for i in range(1, 3):" in source


@pytest.mark.parametrize("name", ["reads_an_item", "reads_a_list", "selects_by_mask"])
def test_numbers_and_sizes_that_depend_on_the_data_stay_variables(flattened, name):
    source = flattened("cpu", workload(name)).sources[0]
    assert "expect(" not in source and ("[?, 2]" in source or "# float" in source)


def test_the_folder_runs_without_flatstep(flattened, tmp_path):
    files = flattened("cpu", workload("constants"))
    assert f"{files.name}_constants.pt" in files.support
    program = f"""
import json, sys, torch
sys.modules["flatten"] = None
import {files.name}_rank0 as rank_file
manifest = json.load(open("{files.name}_manifest.json"))
weights, batch = ({{k: torch.rand(v[1]) for k, v in manifest[part].items()}} for part in ("params", "batch"))
weights |= {{name: torch.rand(40) for name in manifest["plain_tensors"]}}
loss, grads = rank_file.step(weights, batch, torch.ones(()), {{}})
print(bool(loss.isfinite()), sorted(grads), grads["a"].data_ptr() != grads["b"].data_ptr())
"""
    folder = tmp_path / "targets/cpu/optimized_models"
    result = subprocess.run([sys.executable, "-B", "-c", program], cwd=folder, capture_output=True, text=True)
    assert result.stdout.strip() == "True ['a', 'b', 'inf.bias', 'inf.weight'] True", result.stderr


@pytest.mark.parametrize(
    ("target", "name", "message"),
    [
        ("cpu", "unsteady_branch", f"{LINE} reads a value"),
        ("cpu", "counts_nonzeros", f"{LINE} reads a value"),
        ("cpu", "counts_its_batches", "reads a value that was 1"),
        ("cpu", "keeps_state_in_python", f"does not repeat itself.*{LINE} uses a value from outside torch"),
        ("cpu", "not_repeatable", f"does not repeat itself.*{LINE}"),
        ("cpu", "draws_in_python", f"{LINE} draws from Python's or numpy's random generator"),
        ("cpu", "outside_parameter", f"{LINE} uses a parameter .* not in the Workload's model"),
        ("cpu", "grows_a_buffer", rf"{LINE} sets the buffer seen to f32\[7, 2\]"),
        ("cpu", "reentrant", f"{LINE} checkpoints with use_reentrant=True"),
        ("cpu", "own_generator", f"{LINE} .*Generator"),
        ("cpu", "not_finite", "the loss is not finite"),
        ("cpu", "all_zero", "every gradient is zero"),
        ("cpu", "vector_loss", "scalar"),
        ("cpu", "raises", r"no such checkpoint\nworkloads.py, line \d+, in raises"),
        ("cpu", "no_workload", "must return a flatten.Workload"),
        ("cpu", "stak", "no function stak. Did you mean stack"),
        ("cpu_tp2", "odd_sizes", "has no tp_plan"),
        ("cpu_tp2", "unties", "3.weight is tied to 0.weight"),
        ("cpu_ep2", "stack", "has no ep_plan"),
        ("cpu_fsdp2", "tied_frozen_and_unused", "`blocks` that share nothing"),
        ("cpu_fsdp2", "ranks_differ", f"Ranks 0 and 1 run different ops.*{LINE}"),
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
