"""What `load_step` adds to the rank file's own `step`, guards included, after the built-in rewrites.

python benchmarks/step_overhead.py [MODEL]
"""

import sys
import tempfile
import time
from statistics import median

import torch

from agent import Optimizer
from flatten import load_step, load_workload

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        with Optimizer("cpu", root=root, llm="none", model=(sys.argv[1:] or ["llama3_small"])[0]) as optimizer:
            optimizer.run()
        torch.set_num_threads(1)
        workload = load_workload("cpu", root=root)
        step = load_step("cpu", workload.model, root=root)
    inner, inside, own, whole = step._flat._step, list[float](), list[float](), list[float]()

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        results = inner(*arguments)
        inside.append(time.perf_counter() - start)
        return results

    step._flat._step = timed
    for _ in range(100):  # the median leaves out the few calls that are checked against eager
        batch = workload.batch(torch.default_generator)
        workload.model.zero_grad()
        start = time.perf_counter()
        step(batch)
        whole.append(time.perf_counter() - start)
        own.append(whole[-1] - inside[-1])
    added, total, blocks = median(own), median(whole), len(step.manifest.blocks)
    print(f"load_step takes {added * 1e3:.3f} ms of a step's {total * 1e3:.2f} ms: {added / total:.2%}")
    print(f"That is {added / blocks * 1e6:.0f} microseconds for each of the {blocks} blocks")
