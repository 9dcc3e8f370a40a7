"""The built-in models' sizes and default settings. No torch here: the controller reads it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LlamaConfig:
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab_size: int
    rope_base: float = 500_000.0
    norm_eps: float = 1e-5

    @property
    def head_dim(self) -> int:
        return self.dim // self.heads


@dataclass(frozen=True)
class Preset:
    config: LlamaConfig
    defaults: dict[str, Any] = field(default_factory=dict)


PRESETS = {
    "llama3_tiny": Preset(
        LlamaConfig(dim=64, layers=4, heads=4, kv_heads=2, ffn_dim=192, vocab_size=512),
        {"seq_len": 64, "batch_size": 2, "dtype": "float32"},
    ),
    "llama3_small": Preset(
        LlamaConfig(dim=128, layers=4, heads=4, kv_heads=2, ffn_dim=384, vocab_size=1024),
        {"seq_len": 128, "batch_size": 2, "dtype": "float32"},
    ),
    "llama3_debug": Preset(
        LlamaConfig(dim=256, layers=6, heads=16, kv_heads=16, ffn_dim=768, vocab_size=2048),
        {"seq_len": 256, "batch_size": 2, "dtype": "float32"},
    ),
    "llama3_8b": Preset(
        LlamaConfig(dim=4096, layers=32, heads=32, kv_heads=8, ffn_dim=14_336, vocab_size=128_256),
        {"seq_len": 8192, "batch_size": 1, "dtype": "bfloat16", "mixed_precision": True, "ac": "full"},
    ),
}
