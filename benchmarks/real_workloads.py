"""Pretrained models, fine-tuned at the sizes that people use.

Each function gives a model, and a function that makes the arguments of its call number `n`. If the loss is
not the model's own, a function of those arguments comes third.
"""

from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from torch import Generator, Tensor, nn

Batch = dict[str, Any]
FineTuning = tuple[nn.Module, Callable[[int], Batch]]

_IGNORED = -100


def _generator(seed: int) -> Generator:
    return Generator().manual_seed(seed)


def _padded(generator: Generator, rows: int, longest: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Tokens and their mask. The lengths are log-normal, as in text, and each row is padded to the longest."""
    lengths = (longest * 0.4 * torch.exp(0.5 * torch.randn(rows, generator=generator))).long().clamp(6, longest)
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    return torch.randint(1000, vocabulary, mask.shape, generator=generator) * mask, mask


def _images(rows: int, side: int, classes: int) -> Callable[[int], Batch]:
    def batch(n: int) -> Batch:
        generator = _generator(n)
        pixels = torch.randn(rows, 3, side, side, generator=generator)
        return {"pixel_values": pixels, "labels": torch.randint(classes, (rows,), generator=generator)}

    return batch


def minilm() -> FineTuning:
    """Text classification, on 16 padded rows of up to 96 tokens."""

    def batch(n: int) -> Batch:
        ids, mask = _padded(generator := _generator(n), 16, 96, 30000)
        return {"input_ids": ids, "attention_mask": mask, "labels": torch.randint(4, (16,), generator=generator)}

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=4), batch


def distilgpt2() -> FineTuning:
    """Language modelling, on 2 full rows of 128 tokens."""

    def batch(n: int) -> Batch:
        ids = torch.randint(50000, (2, 128), generator=_generator(n))
        return {"input_ids": ids, "labels": ids, "use_cache": False}

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), batch


def smollm2() -> FineTuning:
    """Instruction tuning, on 4 padded rows of up to 128 tokens. The first third of a row is its prompt."""

    def batch(n: int) -> Batch:
        ids, mask = _padded(_generator(n), 4, 128, 49000)
        is_answer = (torch.arange(ids.shape[1]) >= mask.sum(1, keepdim=True) // 3) & mask.bool()
        labels = ids.masked_fill(~is_answer, _IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}

    return transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32), batch


def smollm2_lora() -> FineTuning:
    """The same, with adapters of rank 16 on every linear layer of the blocks."""
    model: Any
    model, batch = smollm2()
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    return peft.get_peft_model(model, config), batch


def trl_sft() -> FineTuning:
    """SmolLM2's instruction tuning with the `forward` that TRL's SFTTrainer gives a model, in float32."""
    from trl.trainer.utils import add_fused_lm_head

    model: Any
    model, batch = smollm2()
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    return model, lambda n: batch(n) | {"fused_lm_head": True}


def embeddings() -> tuple[nn.Module, Callable[[int], Batch], Callable[..., Tensor]]:
    """sentence-transformers' MiniLM and its usual loss, on 8 pairs of padded rows of up to 96 tokens."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def batch(n: int) -> Batch:
        sides = (_padded(_generator(2 * n + side), 8, 96, 30000) for side in range(2))
        return {
            "sentence_features": [{"input_ids": ids, "attention_mask": mask} for ids, mask in sides],
            "labels": None,
        }

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return model, batch, MultipleNegativesRankingLoss(model)


def t5() -> FineTuning:
    """Text to text, on 4 padded rows of up to 128 tokens with answers of up to 48."""

    def batch(n: int) -> Batch:
        ids, mask = _padded(_generator(n), 4, 128, 32000)
        answers, answer_mask = _padded(_generator(n + 10**6), 4, 48, 32000)
        labels = answers.masked_fill(answer_mask == 0, _IGNORED)
        return {"input_ids": ids, "attention_mask": mask, "labels": labels, "use_cache": False}

    return transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small"), batch


def resnet() -> FineTuning:
    """Image classification, on 4 images of 160 x 160."""
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), _images(4, 160, 1000)


def dinov2() -> FineTuning:
    """Image classification, on 2 images of 224 x 224."""
    model = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=10)
    return model, _images(2, 224, 10)
