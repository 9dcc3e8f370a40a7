"""`attach` over whole steps of a training script, with its optimizer, beside eager and torch.compile.

python benchmarks/scripts.py [FLAGS OF examples/train_gpt.py]
"""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from statistics import median

import torch
from racing import empty_caches, optimize, ratio_of_times, table_row

import flatstep

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_gpt

_WARM_UP, _ROUNDS = 33, 90  # so that the timed calls hold only one that is checked against eager


def race(
    steps: Mapping[str, Callable[[], object]], warm_up: int = _WARM_UP, rounds: int = _ROUNDS
) -> dict[str, list[float]]:
    """Each step's seconds. They take turns, and each goes first equally often."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(warm_up + rounds):
        for name in (list(steps) * 2)[number % len(steps) :][: len(steps)]:
            start = time.perf_counter()
            steps[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[warm_up:] for name, times in seconds.items()}


def row(flags: list[str]) -> str:
    """For the table of `speedups.py`."""
    options = train_gpt.parse(flags)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        empty_caches(Path(root))
        attached = partial(train_gpt.Training, options, partial(flatstep.attach, root=root))
        recording = attached()
        for _ in range(8):
            recording.step()
        seconds, start = optimize("cpu", root), time.monotonic()
        (compiled := train_gpt.Training(options, lambda model, _: torch.compile(model))).step()
        compile_s, checksums = time.monotonic() - start, set()
        for training in (eager := train_gpt.Training(options, lambda model, _: model), ours := attached()):
            torch.manual_seed(0)
            for _ in range(10):
                training.step()
            checksums.add(training.checksum())
        times = race({"eager": eager.step, "compile": compiled.step, "ours": ours.step})
    if len(checksums) > 1 or flatstep.counts(ours.model).eager:
        raise flatstep.FlatstepError(f"The result differs from eager, or did not run: {flatstep.counts(ours.model)}")
    cells = [
        " ".join(["`train_gpt.py`", *flags]),
        "`cpu`",
        *(f"{median(times[x]) * 1e3:.1f}" for x in ("eager", "ours")),
    ]
    cells += [ratio_of_times(times[x], times["ours"]) for x in ("eager", "compile")]
    return table_row([*cells, "-", "-", "-", f"{seconds:.0f} / {compile_s:.0f}"])


if __name__ == "__main__":
    print(row(sys.argv[1:]))
