"""Tiny models, from nothing to a result with the built-in rewrites, and that result beside eager and torch.compile.

    python benchmarks/speedups.py [TARGET:WORKLOAD[:THREADS] ...]

Run it with nothing else running. Every row starts with empty compiler caches. Eager is `fully_shard` and
DTensor where the target has fsdp and tp. torch.compile is the faster of the whole step and the blocks alone.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import padded_batches
import scripts
from racing import hf_model, measure, ratio, table_head, table_row

from bench.tables import cell

_TINY = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 512}
_CONFIGS = {
    "gpt2": _TINY,
    "bert": _TINY | {"intermediate_size": 256},
    "qwen3": _TINY | {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 16},
}
_ROWS = [f"cpu:{each}" for each in ("llama3_tiny", "llama3_small", "llama3_small:2", *_CONFIGS)]
_ROWS += ["cpu:train_gpt", "cpu:trainer", "cpu_fsdp2:llama3_tiny", "cpu_tp2_fsdp4:llama3_tiny"]
_ROUNDS = 60
_HEADINGS = "Workload | Target | Eager, ms | Optimized, ms | Over eager | Over compile | MFU | Floor | "
_HEADINGS += "Peak MiB, eager / optimized | Seconds to result / to compile"


def _flags(workload: str, root: Path) -> dict[str, Any]:
    if workload not in _CONFIGS:
        return {"model": workload}
    model = hf_model(root / workload, {"model_type": workload, **_CONFIGS[workload]})
    return {"model": model, "seq_len": 64, "batch_size": 2}


def row(target: str, workload: str, threads: str = "1") -> str:
    if workload == "train_gpt":
        return scripts.row([])
    if workload == "trainer":
        return padded_batches.trainer_row()
    modes = ["eager", "compile", "compile-blocks", "optimized"]
    with tempfile.TemporaryDirectory() as root:
        flags = _flags(workload, Path(root)) | {"threads": int(threads)}
        comparison, seconds = measure(target, flags, modes, _ROUNDS, Path(root))
    eager, *compiled, ours = comparison.modes.values()
    best = min(compiled, key=lambda result: result.step_time_ms or float("inf"))
    cells = [
        f"`{workload}`" + (f", {threads} threads" if threads != "1" else ""),
        f"`{target}`",
        *(cell(each.step_time_ms, ".1f") for each in (eager, ours)),
        ratio(eager, ours),
        ratio(best, ours),
        f"{ours.mfu:.0f}%",
        cell(ours.floor_share, ".0%"),
        " / ".join(cell(each.peak_memory_bytes, ".0f", 2**20) for each in (eager, ours)),
        f"{seconds:.0f} / {cell(compiled[0].warmup_s, '.0f')}",
    ]
    return table_row(cells)


if __name__ == "__main__":
    print(table_head(_HEADINGS), flush=True)
    for each in sys.argv[1:] or _ROWS:
        print(row(*each.split(":")), flush=True)
