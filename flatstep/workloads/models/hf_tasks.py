"""What a Hugging Face model is trained to do, and random batches for that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Generator, Tensor

from flatstep.errors import FlatstepError

_IGNORED = -100
_MASKED_SHARE = 0.15
_IMAGE_SIZE = 224

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    """One kind of training, such as causal language modelling, and how to draw a batch for it."""

    name: str
    """As in `AutoModelFor...`."""
    draw: Callable[[Any, int, int, Generator], Batch]

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, f"AutoModelFor{self.name}")

    def batches(self, model: Any, batch_size: int, seq_len: int) -> Callable[[Generator], Batch]:
        config = model.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        if positions and seq_len > positions > 0 and not getattr(config, "rope_parameters", None):
            raise FlatstepError(f"seq_len {seq_len} is more than the {positions} positions that the model has.")
        return partial(self.draw, model, batch_size, seq_len)

    def class_name(self, config: Any) -> str | None:
        mapping = self.auto_class._model_mapping
        return mapping[type(config)].__name__ if type(config) in mapping else None


def choose_task(config: Any) -> Task:
    """The task of the class that the config names, or else the first that the architecture has a class for."""
    offered = {task: name for task in _TASKS if (name := task.class_name(config))}
    if not offered:
        raise FlatstepError(
            f"hf: makes batches for {', '.join(task.name for task in _TASKS)}, and {config.model_type} is none of "
            "these. Return a Workload with its batch and loss from a file.py:function."
        )
    return min(offered, key=lambda task: offered[task] not in (config.architectures or ()))


def _tokens(model: Any, batch_size: int, seq_len: int, generator: Generator) -> Tensor:
    return torch.randint(model.config.get_text_config().vocab_size, (batch_size, seq_len), generator=generator)


def _padded(model: Any, batch_size: int, seq_len: int, generator: Generator) -> Batch:
    """Every row has some padding: on a mask of all ones, transformers takes another branch."""
    lengths = torch.randint(max(seq_len // 2, 1), max(seq_len, 2), (batch_size, 1), generator=generator)
    mask = torch.arange(seq_len) < lengths
    padding = getattr(model.config, "pad_token_id", None) or 0
    return {
        "input_ids": _tokens(model, batch_size, seq_len, generator).where(mask, padding),
        "attention_mask": mask.long(),
    }


def _next_tokens(model: Any, batch_size: int, seq_len: int, generator: Generator) -> Batch:
    tokens = _tokens(model, batch_size, seq_len, generator)
    return {"input_ids": tokens, "labels": tokens.clone()}


def _masked_tokens(model: Any, batch_size: int, seq_len: int, generator: Generator) -> Batch:
    batch = _padded(model, batch_size, seq_len, generator)
    asked = torch.rand(batch_size, seq_len, generator=generator) < _MASKED_SHARE
    asked[:, 0] = True
    labels = _tokens(model, batch_size, seq_len, generator).where(asked & batch["attention_mask"].bool(), _IGNORED)
    return batch | {"labels": labels}


def _target_tokens(model: Any, batch_size: int, seq_len: int, generator: Generator) -> Batch:
    for key in ("pad_token_id", "decoder_start_token_id"):  # a config that was typed may have neither
        if getattr(model.config, key, None) is None:
            setattr(model.config, key, 0)
    target = _padded(model, batch_size, seq_len, generator)
    labels = target["input_ids"].where(target["attention_mask"].bool(), _IGNORED)
    return _padded(model, batch_size, seq_len, generator) | {"labels": labels}


def _classes(model: Any, shape: tuple[int, ...], generator: Generator) -> Tensor:
    count = model.config.num_labels
    if model.config.problem_type == "multi_label_classification":
        return torch.randint(2, (*shape, count), generator=generator).float()
    if count == 1 or model.config.problem_type == "regression":
        return torch.randn(*shape, count, generator=generator)
    return torch.randint(count, shape, generator=generator)


def _labelled_texts(model: Any, batch_size: int, seq_len: int, generator: Generator) -> Batch:
    return _padded(model, batch_size, seq_len, generator) | {"labels": _classes(model, (batch_size,), generator)}


def _labelled_tokens(model: Any, batch_size: int, seq_len: int, generator: Generator) -> Batch:
    batch = _padded(model, batch_size, seq_len, generator)
    labels = _classes(model, (batch_size, seq_len), generator).where(batch["attention_mask"].bool(), _IGNORED)
    return batch | {"labels": labels}


def _labelled_images(model: Any, batch_size: int, _seq_len: int, generator: Generator) -> Batch:
    size = getattr(model.config, "image_size", None) or _IMAGE_SIZE
    shape = (batch_size, getattr(model.config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))
    pixels = torch.randn(shape, generator=generator).to(model.dtype)
    return {"pixel_values": pixels, "labels": _classes(model, (batch_size,), generator)}


# An encoder often has a causal class too, and an encoder-decoder a masked one, so those come later.
_TASKS = (
    Task("Seq2SeqLM", _target_tokens),
    Task("MaskedLM", _masked_tokens),
    Task("CausalLM", _next_tokens),
    Task("ImageClassification", _labelled_images),
    Task("SequenceClassification", _labelled_texts),
    Task("TokenClassification", _labelled_tokens),
)
