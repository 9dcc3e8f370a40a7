"""Tiny configs of Hugging Face architectures."""

import json

import torch
import transformers

from flatten import Workload

_TEXT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 51, "intermediate_size": 25}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen3": _DECODER,
    "gpt2": _TEXT,
    "bert": _TEXT,
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 5, "num_heads": 4, "vocab_size": 51},
    "qwen3_moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "vit": _TEXT | {"image_size": 16, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [3, 3], "image_size": 32},
}


def write_config(folder, kind, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **CONFIGS[kind], **changes}))
    return f"hf:{folder}"


def _llama_with_padding(model):
    def batch(generator):
        tokens = torch.randint(51, (2, 8), generator=generator)
        mask = torch.arange(8) < torch.randint(3, 8, (2, 1), generator=generator)
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}

    return Workload(model, batch, lambda model, batch: model(**batch).loss)


def padded():
    return _llama_with_padding(transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIGS["llama"])))


def lora():
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    return _llama_with_padding(peft.get_peft_model(padded().model, config))


def loops_over_experts():
    config = transformers.Qwen3MoeConfig(**CONFIGS["qwen3_moe"], experts_implementation="eager")
    return _llama_with_padding(transformers.Qwen3MoeForCausalLM(config))
