"""On the first card: from nothing to a result with the built-in rewrites alone, and that beside its peers.

Run it with nothing else on the card. Each ratio is the peer's time over ours. "Deterministic" peers run under the
conditions that equal bits need, and "default" ones as users run them today. After `--minutes`, less the longest row
so far, no further row is begun, and the command for the remaining ones is printed.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import optimizer_step
import torch
from racing import hf_model, measure, ratio, table_head

from bench.compare import text
from bench.tables import cell
from flatten import FlatstepError
from flatten.workers.hardware import first_label

_SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
}
_CUT_8B = f"{Path(__file__).resolve().with_name('gpu_models.py')}:llama3_8b_4_layers"
WORKLOADS: dict[str, dict[str, Any]] = {
    "llama3_1b": {"model": "llama3_1b"},
    "qwen3_0.6b": {"model": "qwen3_0.6b"},
    "llama3_8b_4_layers": {"model": _CUT_8B, "seq_len": 8192, "batch_size": 1, "dtype": "bfloat16"},
    "gpt2": {"model": {"model_type": "gpt2"}, "seq_len": 1024, "batch_size": 8, "autocast": True},
    "smollm2": {"model": _SMOLLM2, "seq_len": 512, "batch_size": 1, "dtype": "bfloat16"},
}
_ROWS = (*WORKLOADS, "optimizer")
_BOUND_BY_LAUNCHES = ("smollm2",)  # there torch.compile runs with reduce-overhead
_HEADINGS = "Workload | Optimized, ms | MFU | Over deterministic eager | Over deterministic compile | "
_HEADINGS += "Over default eager | Over default compile | Peak GiB, eager / optimized | Seconds to result / to compile"


def flags_of(name: str, root: Path) -> dict[str, Any]:
    flags = WORKLOADS[name]
    return flags | {"model": hf_model(root / name, flags["model"])} if isinstance(flags["model"], dict) else flags


def row(target: str, name: str, out: Path) -> str:
    """The comparison, the profiles, the run's log and the files go into `out`."""
    compiled = "compile-graphs" if name in _BOUND_BY_LAUNCHES else "compile"
    modes = ["eager", f"{compiled}-deterministic", "eager-default", compiled, "optimized"]
    with tempfile.TemporaryDirectory() as root:
        try:
            comparison, seconds = measure(target, flags_of(name, Path(root)), modes, 10, Path(root))
        finally:
            for folder in (*Path(root).glob("runs"), *Path(root).glob("targets")):
                shutil.copytree(folder, out / folder.name, dirs_exist_ok=True)
    (out / "comparison.json").write_text(comparison.model_dump_json(indent=1))
    (out / "comparison.txt").write_text(text.describe(comparison, per_step=False), "utf-8")
    *peers, ours = comparison.modes.values()
    cells = [
        f"`{name}`",
        cell(ours.step_time_ms, ".1f"),
        f"{cell(ours.mfu, '.0f')}%",
        *(ratio(peer, ours) for peer in peers),
        " / ".join(cell(each.peak_memory_bytes, ".1f", 2**30) for each in (peers[0], ours)),
        f"{seconds:.0f} / {cell(peers[1].warmup_s, '.0f')}",
    ]
    return f"| {' | '.join(cells)} |"


def _optimizer_table() -> str:
    """It comes last, since this process then holds the card."""
    cells = optimizer_step.row("llama3_1b", torch.device("cuda", 0))
    return f"\n{table_head(optimizer_step.HEADINGS)}\n{cells}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(_ROWS)}")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=Path, default=Path("profiles/bench-gpu"))
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(_ROWS):
        parser.error(f"there is no row {min(unknown)}; the rows are {', '.join(_ROWS)}")
    target, pending = first_label(), [name for name in _ROWS if name in (flags.rows or _ROWS)]
    deadline, longest_s, failures = time.monotonic() + 60 * flags.minutes, 0.0, list[str]()
    print(f"On {target}. Profiles and files go into {flags.out}.\n\n{table_head(_HEADINGS)}", flush=True)
    while pending and (start := time.monotonic()) + longest_s < deadline:
        name = pending.pop(0)
        try:
            print(_optimizer_table() if name == "optimizer" else row(target, name, flags.out / name), flush=True)
        except FlatstepError as error:  # the other rows are still worth the card's time
            failures.append(f"{name} failed. {error}")
        longest_s = max(longest_s, time.monotonic() - start)
    if pending:
        print(f'\nThe time is up. For the remaining rows: make bench-gpu ROWS="{" ".join(pending)}"')
    if failures:
        raise FlatstepError("\n".join(failures))


if __name__ == "__main__":
    try:
        main()
    except FlatstepError as error:
        sys.exit(str(error))
