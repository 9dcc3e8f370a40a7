"""Train the target's workload eagerly and through `load_step`, with accumulation. Fails if the weights differ."""

import os
import sys

import torch

from flatten import load_step, load_workload


def train(target, optimized):
    workload, device = load_workload(target), "cpu" if target == "cpu" else "cuda"
    model, generator = workload.model.to(device), torch.Generator().manual_seed(0)
    step = load_step(target, model) if optimized else lambda batch: workload.loss(model, batch).backward()
    optimizer = torch.optim.AdamW(model.parameters())
    for number in range(12):
        for _ in range(1 + number % 3):
            step(tuple(tensor.to(device) for tensor in workload.batch(generator)))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=number % 4 > 0)
    return [param.detach().view(torch.uint8) for param in model.parameters()]


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    eager, flat = (train(sys.argv[1], optimized) for optimized in (False, True))
    assert all(map(torch.equal, eager, flat))
