"""How further architectures fare, and how the file and the time grow with the layers.

python benchmarks/architectures.py
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload
from flatstep.files.target import Target
from flatten.control.baseline import flatten
from flatten.control.launcher import HF_PRELOADS, PRELOADS
from flatten.control.session import Session
from flatten.workers.pool import Pool

TEXT = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 48, "vocab_size": 99}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
BART = {"d_model": 32, "encoder_layers": 3, "decoder_layers": 3, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "depths")
CONFIGS: list[tuple[str, dict[str, Any]]] = [
    ("gemma3_text", DECODER | {"sliding_window": 4}),
    ("mixtral", DECODER | {"num_local_experts": 4}),
    ("mamba", TEXT),
    ("t5", {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 6, "num_heads": 4, "vocab_size": 99}),
    ("bart", BART | {"vocab_size": 99}),
    ("deberta-v2", TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    ("swin", {"image_size": 32, "embed_dim": 16, "depths": [2, 4], "num_heads": [2, 4], "window_size": 2}),
    ("swin", {"image_size": 128, "embed_dim": 8, "depths": [2, 2, 6, 2], "num_heads": [1, 2, 4, 8], "window_size": 4}),
    ("convnext", {"image_size": 32, "num_stages": 2, "hidden_sizes": [8, 16], "depths": [3, 3]}),
    ("llama", DECODER),
    ("llama", DECODER | {"num_hidden_layers": 40}),
]


def outcome(pool: Pool, kind: str, config: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as root:
        Path(root, "config.json").write_text(json.dumps({"model_type": kind, **config}))
        stored = StoredWorkload.select("cpu", root=root, model=f"hf:{root}", name=kind, seq_len=8, batch_size=2)
        start = time.monotonic()
        with Session(stored, lambda _: None, pool=pool) as session:
            try:
                flatten(session)
            except FlatstepError as refusal:
                return f"refused: {refusal}"
            size = len(session.read(stored.flattened).sources[0])
        return f"byte-equal, {size / 1000:.1f} kB, {time.monotonic() - start:.1f} s"


if __name__ == "__main__":
    with Pool(Target("cpu"), 1, PRELOADS + HF_PRELOADS) as pool:
        for kind, config in CONFIGS:
            layers = next(config[key] for key in DEPTHS if key in config)
            print(f"{kind}, {layers} layers: {outcome(pool, kind, config)}", flush=True)
