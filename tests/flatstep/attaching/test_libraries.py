"""Scripts that other libraries drive end on the same weights, optimizer state and random state with the line added."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # Trainer sets it
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def language_model(**changes):
    sizes = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 8, "attention_dropout": 0.1}
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, tie_word_embeddings=True, **changes))


def padded_rows(count=48):
    """The last four are not padded."""
    rows = []
    for number in range(count):
        ids, mask = torch.randint(64, (12,)), torch.arange(12) < (12 if number >= count - 4 else 5 + number % 7)
        rows.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return rows


def with_trainer(model, folder, resume=None, **options):
    defaults = {"max_steps": 12, "save_strategy": "no", "per_device_train_batch_size": 4, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **defaults | options)
    rows = padded_rows()
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
    trainer.train(resume_from_checkpoint=resume)
    return model, trainer.optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 5},
        {"label_smoothing_factor": 0.1, "bf16": True},
        {"gradient_checkpointing": True, "bf16": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_trainer(three_commands, tmp_path, options):
    counts = three_commands(lambda prepare: with_trainer(prepare(language_model()), tmp_path / "out", **options))
    assert (counts.flat, counts.eager) == (12 * options.get("gradient_accumulation_steps", 1), 0)
    assert bool(counts.evaluations) == ("eval_steps" in options)


@pytest.mark.slow
def test_trainer_saves_and_resumes_with_a_rewritten_file(three_commands, tmp_path):
    def train(prepare):
        with_trainer(prepare(language_model()), tmp_path / "out", save_strategy="steps", save_steps=6)
        return with_trainer(prepare(language_model()), tmp_path / "out", tmp_path / "out/checkpoint-6")

    assert three_commands(train, rewrite=True).flat == 6
    assert type(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-12")) is type(
        language_model()
    )


@pytest.mark.parametrize("is_attached_first", [True, False])
def test_accelerate_with_a_cache_in_the_outputs_and_a_batch_without_padding(three_commands, is_attached_first):
    def train(prepare):
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), language_model()
        optimizer, loader = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(padded_rows(), 4)
        model, optimizer, loader = accelerator.prepare(
            prepare(model) if is_attached_first else model, optimizer, loader
        )
        model, keys = model if is_attached_first else prepare(model), []
        for batch in loader:
            outputs = model(**batch)
            keys.append(outputs.past_key_values.layers[1].keys)
            accelerator.backward(outputs.loss)
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        text = model.generate(batch["input_ids"], max_new_tokens=3, do_sample=False)
        return model, optimizer.state_dict()["state"], keys, text

    with pytest.warns(UserWarning, match=r"masking_utils.py, line \d+(\) gets True| reads a value)"):
        counts = three_commands(train)
    assert (counts.flat, counts.eager, counts.evaluations) == (11, 1, 3)


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "bf16": True}], ids=["plain", "checkpointed"])
def test_lora_spends_nothing_on_frozen_weights(three_commands, tmp_path, options):
    import peft

    def train(prepare):
        lora = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        return with_trainer(prepare(peft.get_peft_model(language_model(), lora)), tmp_path / "out", **options)

    assert three_commands(train).flat == 12
    (file,) = tmp_path.glob("targets/cpu/optimized_models/*_rank0.py")
    lines = [line for line in file.read_text().splitlines() if line.lstrip().startswith("grads[") and '"]' in line]
    assert lines and all("lora_" in line for line in lines)
    products = re.findall(r"aten\.mm\..*# \w+\[(\d+), (\d+)\]", file.read_text())
    assert products and all(rows == "48" or "4" in (rows, columns) for rows, columns in products), (
        "tokens, or LoRA's rank"
    )


def test_hidden_states_that_transformers_collects_with_hooks(three_commands):
    def train(prepare):
        model = prepare(language_model(use_cache=False))
        for _ in range(4):
            outputs = model(input_ids=(ids := torch.randint(64, (2, 6))), labels=ids, output_hidden_states=True)
            (outputs.loss + outputs.hidden_states[1].square().mean()).backward()
        return [model]

    assert three_commands(train).flat == 4


def test_lightning_with_a_loss_outside_the_model(three_commands, tmp_path, caplog):
    import lightning

    caplog.set_level(logging.ERROR, "lightning.pytorch")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(), nn.Linear(16, 4))

        def forward(self, x):
            return self.layers(x)

        def training_step(self, batch, _):
            self.log("loss", loss := F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def train(prepare):
        data = torch.utils.data.TensorDataset(torch.randn(40, 8), torch.randint(4, (40,)))
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=2, precision="bf16-mixed", default_root_dir=tmp_path, **options)
        trainer.fit(model := prepare(Classifier()), torch.utils.data.DataLoader(data, 8, shuffle=True))
        return model, trainer.optimizers[0].state_dict()["state"]

    assert three_commands(train).flat == 10


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_a_vision_model_in_channels_last_with_an_average_of_its_weights(three_commands, kind):
    sizes = {"resnet": {"hidden_sizes": [8, 16], "depths": [2, 2], "embedding_size": 8}}
    sizes["vit"] = SIZES | {"image_size": 16, "patch_size": 8, "hidden_dropout_prob": 0.1}

    def train(prepare):
        config = transformers.AutoConfig.for_model(kind, num_labels=5, **sizes[kind])
        model = transformers.AutoModelForImageClassification.from_config(config)
        model = prepare(model.to(memory_format=torch.channels_last))
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(6):
            images = torch.randn(4, 3, 16, 16).contiguous(memory_format=torch.channels_last)
            optimizer.zero_grad()
            F.cross_entropy(model(images).logits, torch.randint(5, (4,))).backward()
            optimizer.step()
            average.update_parameters(model)
        return model, optimizer.state_dict()["state"], average.eval()(images).logits

    assert three_commands(train).flat == 6


@pytest.mark.slow
def test_trainer_with_a_padding_collator_and_a_short_last_batch(three_commands, tmp_path):
    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    def train(prepare):
        model = prepare(language_model())
        rows = [torch.randint(1, 64, (length,)) for length in torch.randint(17, 257, (41,)).tolist()]
        options = {"num_train_epochs": 2, "save_strategy": "no", "per_device_train_batch_size": 4}
        arguments = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, report_to=[], **options)
        (trainer := transformers.Trainer(model, arguments, collate, rows)).train()
        return model, trainer.optimizer.state_dict()["state"]

    counts = three_commands(train, rewrite=True)
    assert (counts.flat, counts.eager) == (22, 0)
