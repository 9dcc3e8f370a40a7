"""A workload from a Hugging Face model's folder or config."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from flatstep.errors import FlatstepError
from flatstep.files.target import Target
from flatstep.workloads.materialize import parameters_on_meta
from flatstep.workloads.models import hf_tasks
from flatstep.workloads.models.flops import flops_per_token
from flatstep.workloads.models.hf_plan import tp_plan
from flatstep.workloads.workload import Workload, hf_loss


def hf_workload(path: Path, seq_len: int, batch_size: int, dtype: torch.dtype, target: Target) -> Workload:
    """The model is built without weights. They come from its files, which are mapped and not read whole,
    or are random if it has none."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        task = hf_tasks.choose_task(config)
        with parameters_on_meta():
            model = task.auto_class.from_config(config, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise FlatstepError(f"transformers does not load {path}: {str(error).splitlines()[0]}") from None
    workload = Workload(model.train(), task.batches(model, batch_size, seq_len), hf_loss, init=_init)
    if path.is_dir() and any([*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")]):
        workload.checkpoint = lambda: task.auto_class.from_pretrained(path, trust_remote_code=False).state_dict()
    elif target.world_size == 1:  # the model's own way to draw weights needs all of them at once
        workload.checkpoint = lambda: _drawn_weights(task.auto_class, config, dtype)
    if target.tp > 1:
        workload.tp_plan = tp_plan(model)
    if task.name == "CausalLM":
        workload.flops = step_flops(model, seq_len, batch_size)
    return workload


def step_flops(model: Any, seq_len: int, batch_size: int) -> int | None:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    if not heads:
        return None
    per_token = flops_per_token(
        model,
        embedding=model.get_input_embeddings().weight,
        layers=config.num_hidden_layers,
        heads=heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        seq_len=seq_len,
        top_k=getattr(config, "num_experts_per_tok", None),
    )
    return per_token * seq_len * batch_size


def _drawn_weights(auto_class: Any, config: Any, dtype: torch.dtype) -> Any:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return auto_class.from_config(config, dtype=dtype, trust_remote_code=False).state_dict()


def _init(name: str, shard: Tensor, generator: torch.Generator) -> None:
    if shard.dim() > 1:
        shard.normal_(std=0.02, generator=generator)
    else:
        shard.fill_(not name.endswith("bias"))
