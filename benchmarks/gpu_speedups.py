"""On the first card: from nothing to a result with the built-in rewrites alone, and that beside its peers.

Run it with nothing else on the card. Each ratio is the peer's time over ours. "Deterministic" peers run under the
conditions that equal bits need, and "default" ones as users run them today. A row is `flatstep loop` and then
`flatstep compare`, which print as they go, in a folder of its own that keeps their files, logs and traces. After
`--minutes`, less the longest row so far, no further row is begun, and the command for the remaining ones is printed.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from racing import empty_caches, hf_model, ratio, table_head, table_row

from bench.compare.results import Comparison
from bench.result import BYTE_EQUAL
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


def _flatstep(command: str, root: Path, flags: dict[str, Any]) -> Any:
    """Returns what the command prints with `--json`. Its progress goes to our own stderr."""
    words = [f"--{key.replace('_', '-')}{'' if value is True else f'={value}'}" for key, value in flags.items()]
    whole = [sys.executable, "-m", "flatstep", command, f"--root={root}", "--json", *words]
    if (done := subprocess.run(whole, stdout=subprocess.PIPE)).returncode:
        raise FlatstepError(f"flatstep {command} ended with status {done.returncode}.")
    return json.loads(done.stdout)


def optimized(target: str, name: str, root: Path) -> dict[str, Any]:
    """The loop's result. Where `root` has one, that is taken; where it has half of one, the loop goes on from there."""
    if not (file := root / "loop.json").exists():
        is_from_nothing = not root.exists()
        subprocess.run(["git", "init", "--quiet", root], check=True)
        shutil.rmtree(root / name, ignore_errors=True)  # a model's configuration, which is written again
        start = time.monotonic()
        result = _flatstep("loop", root, {"target": target, "llm": "none", **flags_of(name, root)})
        file.write_text(json.dumps(result | {"seconds": time.monotonic() - start if is_from_nothing else None}))
    found: dict[str, Any] = json.loads(file.read_text())
    rejected = sum(attempt["verdict"] not in BYTE_EQUAL for attempt in found["attempts"])
    print(
        f"{name} is byte-equal at {found['speedup']:.2f}x deterministic eager: {found['step_time_ms']:.1f} ms, "
        f"{cell(found['peak_memory_bytes'], '.1f', 2**30)} GiB. The gate rejected {rejected} of the rewrites' attempts."
    )
    return found


def row(target: str, name: str, root: Path, failures: list[str]) -> str:
    """Each peer that does not run is added to `failures`."""
    seconds = optimized(target, name, root)["seconds"]
    compiled = "compile-graphs" if name in _BOUND_BY_LAUNCHES else "compile"
    modes = ["eager", f"{compiled}-deterministic", "eager-default", compiled, "optimized"]
    found = _flatstep("compare", root, {"target": target, "modes": ",".join(modes), "profile": True})
    (root / "comparison.json").write_text(json.dumps(found, indent=1))
    results = Comparison.model_validate(found).modes
    *peers, ours = results.values()
    if not ours.bitwise:
        raise FlatstepError(f"The result {f'did not run: {ours.error}' if ours.error else 'differs from eager.'}")
    failures += [f"On {name}, {mode} did not run." for mode, result in results.items() if result.error]
    cells = [
        f"`{name}`",
        cell(ours.step_time_ms, ".1f"),
        f"{cell(ours.mfu, '.0f')}%",
        *("did not run" if peer.error else ratio(peer, ours) for peer in peers),
        " / ".join(cell(each.peak_memory_bytes, ".1f", 2**30) for each in (peers[0], ours)),
        f"{cell(seconds, '.0f')} / {cell(peers[1].warmup_s, '.0f')}",
    ]
    return table_row(cells)


def _time_the_optimizer() -> None:
    script = Path(__file__).with_name("optimizer_step.py")
    if status := subprocess.run([sys.executable, script, "llama3_1b", "--device=cuda"]).returncode:
        raise FlatstepError(f"{script.name} ended with status {status}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(_ROWS)}")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=Path, default=Path("profiles/bench-gpu"))
    parser.add_argument("--go-on", action="store_true", help="start from what a row's folder has, not from nothing")
    parser.add_argument("--no-peers", action="store_true", help="end each row after its loop")
    flags = parser.parse_args()
    if unknown := set(flags.rows) - set(_ROWS):
        parser.error(f"there is no row {min(unknown)}; the rows are {', '.join(_ROWS)}")
    target, pending = first_label(), [name for name in _ROWS if name in (flags.rows or _ROWS)]
    deadline, longest_s, failures = time.monotonic() + 60 * flags.minutes, 0.0, list[str]()
    table = [table_head(_HEADINGS)]
    print(f"On {target}. Profiles and files go into {flags.out}.")
    while pending and (start := time.monotonic()) + longest_s < deadline:
        root = flags.out.resolve() / (name := pending.pop(0))
        if not flags.go_on:
            shutil.rmtree(root, ignore_errors=True)
        try:
            with tempfile.TemporaryDirectory() as caches:
                empty_caches(Path(caches))
                if name == "optimizer":
                    _time_the_optimizer()
                elif flags.no_peers:
                    optimized(target, name, root)
                else:
                    table.append(row(target, name, root, failures))
                    print("", *table, sep="\n")
        except FlatstepError as error:  # the other rows are still worth the card's time
            failures.append(f"{name} failed. {error}")
        longest_s = max(longest_s, time.monotonic() - start)
    if pending:
        print(f'\nThe time is up. For the remaining rows: make bench-gpu ROWS="{" ".join(pending)}"')
    if failures:
        raise FlatstepError("\n".join(failures))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        main()
    except FlatstepError as error:
        sys.exit(str(error))
