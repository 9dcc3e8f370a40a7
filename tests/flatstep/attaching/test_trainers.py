"""The line stands where a newcomer would put it, and the libraries keep their defaults."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.flatstep.attaching.test_libraries import SIZES, language_model

pytestmark = pytest.mark.slow

STEPS = 20
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "max_steps": STEPS}
QUIET |= {"per_device_train_batch_size": 4, "dataloader_drop_last": True}


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def texts(*columns):
    from datasets import Dataset

    generator = torch.Generator().manual_seed(0)

    def text():
        length = int(torch.randint(5, 14, (), generator=generator))
        return "".join(f" w{number}" for number in torch.randint(3, 64, (length,), generator=generator).tolist()) + " "

    return Dataset.from_dict({column: [text() for _ in range(96)] for column in columns})


def mostly_flat(counts):
    assert counts.flat >= 0.9 * (counts.flat + counts.eager) > 0, counts


@pytest.mark.parametrize("variant", ["full", "lora", "packing"])
def test_supervised_fine_tuning(three_commands, tmp_path, variant):
    import peft
    import trl

    def train(prepare):
        model, packing = prepare(language_model()), {"packing": True, "max_length": 32} if variant == "packing" else {}
        lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"]) if variant == "lora" else None
        options = trl.SFTConfig(str(tmp_path / "out"), **QUIET, **packing)
        data = texts("prompt", "completion")
        trl.SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer(), peft_config=lora).train()
        return (model,)

    mostly_flat(three_commands(train))


def test_preference_training(three_commands, tmp_path):
    import trl

    def train(prepare):
        model, options = prepare(language_model()), trl.DPOConfig(str(tmp_path / "out"), **QUIET)
        data = texts("prompt", "chosen", "rejected")
        trl.DPOTrainer(model, language_model(), options, train_dataset=data, processing_class=tokenizer()).train()
        return (model,)

    mostly_flat(three_commands(train))


def test_reinforcement_learning_on_generated_text(three_commands, tmp_path):
    import trl

    def reward(completions, **_):
        return [float(len(each) % 5) for each in completions]

    def train(prepare):
        model = prepare(language_model())
        options = trl.GRPOConfig(str(tmp_path / "out"), num_generations=2, max_completion_length=6, **QUIET)
        trl.GRPOTrainer(model, reward, options, train_dataset=texts("prompt"), processing_class=tokenizer()).train()
        return (model,)

    mostly_flat(three_commands(train))


def test_sentence_embeddings(three_commands, tmp_path):
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=64)).save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")

    def train(prepare):
        model = prepare(library.SentenceTransformer(str(tmp_path / "bert"), device="cpu"))
        options = library.SentenceTransformerTrainingArguments(str(tmp_path / "out"), **QUIET)
        loss = MultipleNegativesRankingLoss(model)
        library.SentenceTransformerTrainer(model, options, texts("anchor", "positive"), loss=loss).train()
        return (model,)

    mostly_flat(three_commands(train))


def test_diffusion(three_commands, tmp_path):
    import diffusers

    def train(prepare):
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
        model = prepare(diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(STEPS):
            model(torch.randn(2, 3, 8, 8), torch.randint(1000, (2,))).sample.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 5:
                model.save_pretrained(tmp_path / "out")
        return (model,)

    mostly_flat(three_commands(train))
