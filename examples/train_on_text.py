"""Train llama3_tiny on real text twice, eagerly and with the optimized step, and compare the weights' bytes.

    flatstep loop --target cpu --llm none
    python examples/train_on_text.py

    flatstep loop --target cpu_fsdp2 --llm none
    torchrun --standalone --nproc-per-node 2 examples/train_on_text.py --target cpu_fsdp2

The text is Python's language reference, which comes with Python. Each byte is a token.
"""

import argparse
import os
import sys
import time
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from flatten import Workload, load_step, load_workload

TEXT = torch.tensor(list("\n".join(topics.values()).encode()))
MICRO_BATCHES = 2

Batch = tuple[torch.Tensor, torch.Tensor]


def draw(like: Batch, generator: torch.Generator) -> Batch:
    rows, length = like[0].shape
    places = torch.randint(len(TEXT) - length, (rows, 1), generator=generator) + torch.arange(length)
    return TEXT[places], TEXT[places + 1]


def eager_step(workload: Workload, batch: Batch, loss_scale: float) -> torch.Tensor:
    loss = workload.loss(workload.model, batch)
    (loss * loss_scale).backward()
    return loss.detach()


def train(target: str, root: str, steps: int, optimized: bool) -> list[bytes]:
    """Returns the bytes of the final weights."""
    workload = load_workload(target, root=root)
    model, rank = workload.model, dist.get_rank() if dist.is_initialized() else 0
    if dist.is_initialized():
        for module in [*workload.named_blocks().values(), model]:
            fully_shard(module)
    step = load_step(target, model, root=root) if optimized else partial(eager_step, workload)

    optimizer, generator = torch.optim.AdamW(model.parameters(), lr=3e-3), torch.Generator().manual_seed(rank)
    like, losses, start = workload.batch(generator), [], time.perf_counter()
    for _ in range(steps):
        losses += [float(step(draw(like, generator), loss_scale=1 / MICRO_BATCHES)) for _ in range(MICRO_BATCHES)]
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        took = f"{steps} steps in {time.perf_counter() - start:.1f} s"
        print(f"{'optimized' if optimized else 'eager':>9}: {took}, loss {losses[0]:.4f} to {losses[-1]:.4f}")
    whole = (getattr(param, "full_tensor", param.detach)() for param in model.parameters())
    return [tensor.detach().numpy().tobytes() for tensor in whole]


def main() -> bool:
    """Returns whether both runs end on the same weights."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--root", default=".")
    parser.add_argument("--steps", type=int, default=200)
    flags = parser.parse_args()
    torch.set_num_threads(1)  # as the files were proven
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
    eager, optimized = (train(flags.target, flags.root, flags.steps, each) for each in (False, True))
    if os.environ.get("RANK", "0") == "0":
        print(
            f"The final weights {'are byte-equal' if eager == optimized else 'differ'}: {sum(map(len, eager)):,} bytes"
        )
    return eager == optimized


if __name__ == "__main__":
    is_equal = main()
    if dist.is_initialized():
        # Kept until Python ends. Otherwise a thread of gloo may free it just then, which aborts the process.
        barrier = dist.barrier(async_op=True)
        barrier.wait()
        dist.destroy_process_group()
    sys.exit(not is_equal)
