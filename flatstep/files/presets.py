"""The built-in models' sizes and default settings. No torch here: the controller reads it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class LlamaConfig:
    """The sizes of a built-in model."""

    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab_size: int
    rope_base: float = 500_000.0
    norm_eps: float = 1e-5
    qk_norm: bool = False
    experts: int = 0
    """With experts, each feed-forward layer is a mixture of them, and a token takes `top_k`."""
    top_k: int = 0
    head_size: int | None = None
    """Where that is not dim / heads."""
    tied: bool = False
    """Whether the output layer uses the embedding's weight."""

    @property
    def head_dim(self) -> int:
        return self.head_size or self.dim // self.heads

    @property
    def parameters(self) -> int:
        """Those of the matrices, which is nearly all."""
        layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.ffn_dim * max(self.experts, 1)
        return (self.layers * layer + (1 if self.tied else 2) * self.vocab_size) * self.dim


@dataclass(frozen=True)
class Preset:
    """A built-in model, and the settings that it has unless others are given."""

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
    "llama3_1b": Preset(
        LlamaConfig(dim=2048, layers=16, heads=32, kv_heads=8, ffn_dim=8192, vocab_size=128_256, tied=True),
        {"seq_len": 2048, "batch_size": 4, "dtype": "bfloat16"},
    ),
    "qwen3_0.6b": Preset(
        LlamaConfig(
            1024, 28, 16, 8, 3072, 151_936, rope_base=1e6, norm_eps=1e-6, qk_norm=True, head_size=128, tied=True
        ),
        {"seq_len": 2048, "batch_size": 4, "dtype": "bfloat16"},
    ),
    "llama3_8b": Preset(
        LlamaConfig(dim=4096, layers=32, heads=32, kv_heads=8, ffn_dim=14_336, vocab_size=128_256),
        {"seq_len": 8192, "batch_size": 1, "dtype": "bfloat16", "mixed_precision": True, "ac": "full"},
    ),
    "qwen3_8b": Preset(
        LlamaConfig(4096, 36, 32, 8, ffn_dim=12_288, vocab_size=151_936, rope_base=1e6, norm_eps=1e-6, qk_norm=True),
        {"seq_len": 2048, "batch_size": 1, "dtype": "bfloat16", "mixed_precision": True, "ac": "full"},
    ),
    "moe_tiny": Preset(
        LlamaConfig(dim=64, layers=4, heads=4, kv_heads=2, ffn_dim=96, vocab_size=512, experts=8, top_k=2),
        {"seq_len": 64, "batch_size": 2, "dtype": "float32"},
    ),
}

# The presets of a single layer, and their default settings.
LAYERS: dict[str, dict[str, Any]] = {
    "grouped_mm": {"shape": (256, 128, 256, 4), "recipe": "bf16", "dtype": "bfloat16"},
    "moe_layer": {"shape": (128, 64, 96, 8), "recipe": "bf16", "dtype": "bfloat16", "mixed_precision": True},
}
DEFAULTS = {name: preset.defaults for name, preset in PRESETS.items()} | LAYERS
