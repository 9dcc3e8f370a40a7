"""What `load_step` adds to the rank file's own `step`, on `llama3_tiny` after the built-in rewrites.

python benchmarks/step_overhead.py
"""

import tempfile
import time
from statistics import median

import torch

from agent import Optimizer
from flatten import load_step, load_workload

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        with Optimizer("cpu", root=root, llm="none") as optimizer:
            optimizer.run()
        torch.set_num_threads(1)
        workload = load_workload("cpu", root=root)
        step = load_step("cpu", workload.model, root=root)
    inner, inside, whole = step._step, list[float](), list[float]()

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        results = inner(*arguments)
        inside.append(time.perf_counter() - start)
        return results

    step._step = timed
    for _ in range(500):
        batch = workload.batch(torch.default_generator)
        workload.model.zero_grad()
        start = time.perf_counter()
        step(batch)
        whole.append(time.perf_counter() - start)
    own = median(a - b for a, b in zip(whole, inside, strict=True))
    print(f"load_step takes {own * 1e3:.3f} ms of a step's {median(whole) * 1e3:.2f} ms: {own / median(whole):.1%}")
