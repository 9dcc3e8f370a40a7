"""What the benchmarks of speed-ups share: optimize a workload from nothing, and race the result against its peers."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from agent import Optimizer
from bench.compare import timing
from bench.compare.results import Comparison, ModeResult
from bench.decision import Pair, speedup
from bench.result import BYTE_EQUAL
from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload
from flatten.control.session import Session


def hf_model(folder: Path, config: dict[str, Any]) -> str:
    """The `--model` of an architecture with random weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return f"hf:{folder}"


def empty_caches(folder: Path) -> None:
    """From now on all compilers keep their caches in `folder`. Downloaded models stay where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    names = ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    os.environ |= {name: str(folder / name.lower()) for name in names}


def optimize(target: str, root: Path | str, **flags: Any) -> float:
    """Run the built-in rewrites, and return the seconds that this took."""
    start = time.monotonic()
    with Optimizer(target, llm="none", root=root, **flags) as optimizer:
        for attempt in optimizer.run():
            if attempt.verdict not in BYTE_EQUAL:  # the row would otherwise look like any other
                print(f"{attempt.source}: {attempt.verdict}. {attempt.feedback}", file=sys.stderr)
    return time.monotonic() - start


def measure(target: str, flags: dict[str, Any], modes: list[str], steps: int, root: Path) -> tuple[Comparison, float]:
    """With the seconds that reaching the result took. All compiler caches start empty."""
    empty_caches(root)
    seconds = optimize(target, root, **flags)
    with Session(StoredWorkload.select(target, root=root), lambda _: None, timing.PRELOADS) as session:
        comparison = timing.Race(session, modes, warmup=3, steps=steps).run(profiles=root / "profiles")
    if not (ours := comparison.modes["optimized"]).bitwise:
        raise FlatstepError(f"The result {f'did not run: {ours.error}' if ours.error else 'differs from eager.'}")
    return comparison, seconds


def ratio(slow: ModeResult, fast: ModeResult) -> str:
    if slow.error:
        return f"failed: {slow.error[:80]}"
    return ratio_of_times(*([step.step_time_ms or 0 for step in each.steps] for each in (slow, fast)))


def ratio_of_times(slow: list[float], fast: list[float]) -> str:
    """The median ratio of steps that were timed in turn, with its 95% interval."""
    pairs = [Pair(*both) for both in zip(slow, fast, strict=True)]
    return "{:.2f}x ({:.2f} to {:.2f})".format(*speedup(pairs, 0.95))


def table_head(headings: str) -> str:
    return f"| {headings} |\n{'| --- ' * len(headings.split('|'))}|"


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
