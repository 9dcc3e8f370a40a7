"""Train a small GPT on text, as a script in the manner of nanoGPT does. One line of it is flatstep's.

    python examples/train_gpt.py     # trains eagerly, and records a workload
    flatstep loop --llm none
    python examples/train_gpt.py     # faster, and it ends on the same checksum

It also runs under `torchrun --standalone --nproc-per-node 2`, with DDP. The text is Python's language reference.
"""

import argparse
import hashlib
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from gpt_model import GPT
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import flatstep

TEXT = torch.tensor(list("\n".join(topics.values()).encode())) % 65


class Training:
    """The model with its optimizer and its data. `prepare` gets both, and returns what to call."""

    def __init__(self, options: argparse.Namespace, prepare: Callable[[GPT, torch.optim.Optimizer], Any]) -> None:
        self.options, rank = options, dist.get_rank() if dist.is_initialized() else 0
        torch.manual_seed(rank)
        self.model = GPT(layers=options.layers, width=options.width, dropout=options.dropout, bias=options.bias)
        self.optimizer = torch.optim.AdamW(self.model.to(options.device).parameters(), lr=1e-3, betas=(0.9, 0.99))
        self.wrapped = prepare(self.model, self.optimizer)
        if dist.is_initialized():
            self.wrapped = DistributedDataParallel(self.wrapped, bucket_cap_mb=options.bucket_mb)
        self.scaler = torch.GradScaler(options.device, enabled=options.dtype == "float16")
        self.data = torch.Generator().manual_seed(rank)

    def loss(self) -> torch.Tensor:
        places = torch.randint(len(TEXT) - 65, (self.options.batch_size, 1), generator=self.data) + torch.arange(64)
        dtype = getattr(torch, self.options.dtype)
        with nullcontext() if dtype == torch.float32 else torch.autocast(self.options.device, dtype):
            _, loss = self.wrapped(*(TEXT[places + shift].to(self.options.device) for shift in (0, 1)))
        return torch.as_tensor(loss)

    def step(self) -> None:
        for left in reversed(range(self.options.accumulate)):
            with self.wrapped.no_sync() if left and dist.is_initialized() else nullcontext():
                self.scaler.scale(self.loss() / self.options.accumulate).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self) -> float:
        self.model.eval()
        loss = self.loss().item()
        self.model.train()
        return loss

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")}

    def checksum(self) -> str:
        """Of the weights, the optimizer's state and the random state."""
        tensors = [x for x in tree_leaves([self.state(), torch.get_rng_state()]) if isinstance(x, torch.Tensor)]
        return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"steps": 100, "layers": 4, "width": 128, "batch-size": 12, "accumulate": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="of autocast")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--bucket-mb", type=float, help="DDP's bucket_cap_mb")
    parser.add_argument("--load", type=Path, help="resume from this checkpoint")
    parser.add_argument("--save", type=Path, help="write a checkpoint at the end")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse()
    if options.device == "cuda":  # without these, eager does not repeat its own bits
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    training, is_first = Training(options, flatstep.attach), os.environ.get("RANK", "0") == "0"
    for name, state in torch.load(options.load).items() if options.load else ():
        getattr(training, name).load_state_dict(state)
    start = time.perf_counter()
    for number in range(1, options.steps + 1):
        training.step()
        if number % 10 == 0:
            loss, seconds = training.evaluate(), time.perf_counter() - start
            print(f"step {number}: loss {loss:.4f}, {seconds:.1f} s\n" * is_first, end="")
    if is_first:
        print(f"model: {flatstep.counts(training.model)}\noptimizer: {flatstep.counts(training.optimizer)}")
        print(f"checksum {training.checksum()}")
    if is_first and options.save:
        torch.save(training.state(), options.save)


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        # Kept until Python ends. Otherwise a thread of gloo may free it just then, which aborts the process.
        barrier = dist.barrier(async_op=True)
        barrier.wait()
        dist.destroy_process_group()
