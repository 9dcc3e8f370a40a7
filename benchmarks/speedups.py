"""From nothing to a result with the built-in rewrites alone, and that result against eager.

    python benchmarks/speedups.py [TARGET[:MODEL] ...]

Run it with nothing else running. Eager is `fully_shard` and DTensor where the target has fsdp and tp.
"""

import sys
import tempfile
import time

from agent import Optimizer
from bench.result import mebibytes

DEFAULT = ["cpu:llama3_tiny", "cpu:llama3_small", "cpu_fsdp2:llama3_tiny", "cpu_tp2_fsdp4:llama3_tiny"]


def row(target: str, model: str) -> str:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as root, Optimizer(target, model=model, llm="none", root=root) as optimizer:
        attempts = optimizer.run()
        seconds, result = time.monotonic() - start, optimizer.measure()
    assert result.interval and result.peak_memory_bytes is not None and result.reference_peak_memory_bytes is not None
    cells = [
        f"`{model}`",
        f"`{target}`",
        f"{result.reference_step_time_ms:.1f}",
        f"{result.step_time_ms:.1f}",
        f"{result.speedup:.2f}x ({result.interval[0]:.2f} to {result.interval[1]:.2f})",
        f"{result.mfu:.1f}%",
        f"{mebibytes(result.reference_peak_memory_bytes)} / {mebibytes(result.peak_memory_bytes)}",
        f"{sum(attempt.promoted for attempt in attempts)} of {len(attempts)}",
        f"{seconds:.0f} s",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Workload | Target | Eager, ms | Optimized, ms | Speed-up | MFU | Peak memory | Promoted | Took |")
    print("| --- " * 9 + "|", flush=True)
    for each in sys.argv[1:] or DEFAULT:
        target, _, model = each.partition(":")
        print(row(target, model or "llama3_tiny"), flush=True)
