import pytest
import torch
import transformers

from flatstep.errors import FlatstepError
from flatten import load_step, load_workload
from tests import hf_models
from tests.hf_models import CONFIGS, write_config


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_architecture_flattens_from_its_config_and_folds(flattened, tmp_path, kind):
    source = flattened("cpu", write_config(tmp_path / kind, kind), seq_len=8, batch_size=2).sources[0]
    # T5 has two stacks, and the first and the last block of each differ from the rest.
    assert "in reversed(range(" in source and len(source) < (200_000 if kind == "t5" else 60_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kind", "flags"),
    [
        ("cpu_tp2", "llama", {}),
        ("cpu_tp2", "qwen3", {}),
        ("cpu_fsdp2", "t5", {}),
        ("cpu_fsdp2", "gpt2", {"ac": "full", "dtype": "bf16", "mixed_precision": True}),
    ],
)
def test_it_does_so_on_several_ranks_too(flattened, tmp_path, target, kind, flags):
    source = flattened(target, write_config(tmp_path / kind, kind), seq_len=8, **flags).sources[0]
    assert f'groups["{target[4:-1]}"]' in source


def test_the_class_that_a_config_names_decides_the_task(flattened, tmp_path):
    write_config(tmp_path / "bert", "bert", architectures=["BertForSequenceClassification"])
    source = flattened("cpu", f"hf:{tmp_path}/bert/config.json", seq_len=8, batch_size=2).sources[0]
    assert 'batch["labels"]  # i64[2]' in source and "classifier.weight" in source


def test_each_rank_takes_its_part_of_stored_weights(open_session, tmp_path):
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**CONFIGS["qwen3"])).bfloat16()
    model.save_pretrained(tmp_path / "stored")
    expected = {name: param.double().sum().item() for name, param in model.named_parameters()}
    for target in ("cpu_tp2", "cpu_fsdp2"):
        with (
            open_session(target, tmp_path, model=f"hf:{tmp_path}/stored") as session,
            session.start_rank("tests.jobs:Inspector", trusted=True) as team,
        ):
            assert team.call("weight_sums")[0] == pytest.approx(expected)


@pytest.mark.parametrize("target", ["cpu", "cpu_fsdp2"])
def test_a_lora_fine_tune_has_gradients_for_its_adapters_alone(flattened, target):
    source = flattened(target, f"{hf_models.__file__}:lora").sources[0]
    stores = [line for line in source.splitlines() if line.startswith("    grads[layer")]
    assert stores and all("lora_" in line for line in stores)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_a_model_that_the_script_has_loaded_itself_takes_the_flat_step(flattened, tmp_path, kind):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    task = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    task.from_config(config).save_pretrained(tmp_path / "stored")
    flattened("cpu", f"hf:{tmp_path}/stored", seq_len=8, batch_size=2)
    model, draw = task.from_pretrained(tmp_path / "stored").train(), load_workload("cpu", root=tmp_path).batch
    model.config.use_cache = False  # as Trainer does
    step = load_step("cpu", model, root=tmp_path)
    assert all(step(draw(torch.default_generator)).isfinite() for _ in range(3))


def test_a_loop_over_the_experts_that_were_hit_is_refused_with_its_line(flattened):
    with pytest.raises(FlatstepError, match=r"modeling_qwen3_moe.py, line \d+ reads a value"):
        flattened("cpu", f"{hf_models.__file__}:loops_over_experts")


def test_a_model_without_a_plan_is_refused_under_tp(flattened, tmp_path):
    with pytest.raises(FlatstepError, match="gpt2 has no tensor-parallel plan"):
        flattened("cpu_tp2", write_config(tmp_path / "gpt2", "gpt2"))
