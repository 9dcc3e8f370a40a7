"""Hugging Face's dense causal language models."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from flatten.errors import FlatstepError
from flatten.flops import flops_per_token
from flatten.workload import Workload, causal_lm_loss

_TP_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


def hf_workload(path: Path, seq_len: int, batch_size: int, dtype: torch.dtype) -> Workload:
    """Next-token prediction. A batch is `{"input_ids": ..., "labels": ...}`, with no padding.

    A folder with a config and no weights, or a config file alone, gives random weights.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    auto: Any = transformers.AutoModelForCausalLM
    try:
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        _require_dense_and_long_enough(config, seq_len)
        if path.is_dir() and any([*path.glob("*.safetensors"), *path.glob("pytorch_model*.bin")]):
            model = auto.from_pretrained(path, dtype=dtype, trust_remote_code=False)
        else:
            model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise FlatstepError(f"{path} does not load as a causal language model: {reason}") from None
    model.train()

    def batch(generator: torch.Generator) -> dict[str, torch.Tensor]:
        tokens = torch.randint(model.config.vocab_size, (batch_size, seq_len), generator=generator)
        return {"input_ids": tokens, "labels": tokens.clone()}

    return Workload(model, batch, causal_lm_loss, tp_plan=_tp_plan(model), flops=step_flops(model, seq_len, batch_size))


def _require_dense_and_long_enough(config: Any, seq_len: int) -> None:
    if any(getattr(config, key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise FlatstepError(f"{config.model_type} is a mixture of experts; hf: takes dense models only.")
    positions = getattr(config, "max_position_embeddings", None)
    if positions and seq_len > positions and not getattr(config, "rope_parameters", None):
        raise FlatstepError(f"seq_len {seq_len} is more than the {positions} positions that the model has.")


def step_flops(model: Any, seq_len: int, batch_size: int) -> int | None:
    config = model.config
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
    )
    return per_token * seq_len * batch_size


def _tp_plan(model: Any) -> dict[str, Any] | None:
    """The model's own plan for its layers, if it is all columns and rows."""
    plan = model.config.base_model_tp_plan or {}
    if not plan or not set(plan.values()) <= set(_TP_STYLES):
        return None
    return {f"{model.base_model_prefix}.{path}": _TP_STYLES[style]() for path, style in plan.items()}
