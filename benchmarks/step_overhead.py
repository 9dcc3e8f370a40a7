"""What `load_step` adds to the rank file's own `step`, guards included, after the built-in rewrites.

python benchmarks/step_overhead.py [MODEL]
"""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from operator import sub
from statistics import median

import torch
from racing import optimize

from flatten import load_step, load_workload

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        optimize("cpu", root, model=(sys.argv[1:] or ["llama3_small"])[0])
        torch.set_num_threads(1)
        workload = load_workload("cpu", root=root)
        step = load_step("cpu", workload.model, root=root)
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, function: Callable[..., object]) -> Callable[..., object]:
        def call(*arguments: object) -> object:
            start = time.perf_counter()
            result = function(*arguments)
            seconds[name].append(time.perf_counter() - start)
            return result

        return call

    vars(step._flat)["_step"] = timed("file", step._flat._step)
    vars(step)["_prepare"] = timed("guards", step._prepare)
    whole = timed("whole", step)
    for _ in range(100):  # the medians leave out the few calls that are checked against eager
        workload.model.zero_grad()
        whole(workload.batch(torch.default_generator))
    total, blocks = median(seconds["whole"]), len(step.manifest.blocks)
    added = median(map(sub, seconds["whole"], seconds["file"]))
    for name, part in (("load_step adds", added), ("Of that, the guards take", median(seconds["guards"]))):
        print(f"{name} {part / total:.2%} of {total * 1e3:.2f} ms, or {part / blocks * 1e6:.0f} microseconds a block")
