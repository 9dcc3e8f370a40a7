"""Train a Llama under tensor, data, pipeline or context parallelism. flatstep is one line of it.

torchrun --nproc-per-node 4 examples/train_parallel.py --tp 2 --fsdp 2
"""

import argparse
import hashlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from llama_model import Attention, Llama
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.utils._pytree import tree_leaves

import flatstep

MICROBATCHES = 4


def parse(flags: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    numbers = {"pp": 1, "fsdp": 1, "cp": 1, "tp": 1, "steps": 12, "layers": 4, "width": 64, "vocabulary": 256}
    for name, default in (numbers | {"batch": 4, "length": 32}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", default="float32", help="what fully_shard gathers the weights as")
    parser.add_argument("--save", help="a folder for a distributed checkpoint")
    parser.add_argument("--load", help="the same, to resume from")
    return parser.parse_args(flags)


def start(options: argparse.Namespace) -> DeviceMesh:
    if has_gpu := torch.cuda.is_available():
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl" if has_gpu else "gloo")
    axes = ("pp", "fsdp", "cp", "tp")
    return init_device_mesh("cuda" if has_gpu else "cpu", tuple(getattr(options, x) for x in axes), mesh_dim_names=axes)


def split_tensors(model: Llama, mesh: DeviceMesh) -> None:
    """With sequence parallelism: between the matmuls, each rank holds a part of the positions."""
    plan: dict[str, tp.ParallelStyle] = {
        "*_norm": tp.SequenceParallel(),
        "attention": tp.PrepareModuleInput(input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)),
        "attention.w[qkv]": tp.ColwiseParallel(),
        "attention.wo": tp.RowwiseParallel(output_layouts=Shard(1)),
        "feed_forward": tp.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "feed_forward.w[13]": tp.ColwiseParallel(),
        "feed_forward.w2": tp.RowwiseParallel(output_layouts=Shard(1)),
    }
    for block in model.layers.values():
        tp.parallelize_module(block, mesh, plan)
    if isinstance(model.embedding, nn.Embedding):
        style = tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
        tp.parallelize_module(model.embedding, mesh, style)
    if isinstance(model.head, nn.Linear):
        head = tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
        tp.parallelize_module(model, mesh, {"norm": tp.SequenceParallel(), "head": head})


def split_positions(model: Llama, mesh: DeviceMesh) -> None:
    model.angles = model.angles.chunk(mesh.size(), 1)[mesh.get_local_rank()].contiguous()
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        attention.context = mesh


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Training:
    """This rank's part of the model, with its optimizer."""

    def __init__(self, options: argparse.Namespace, mesh: DeviceMesh, prepare: Callable[[Llama], object]) -> None:
        self.options, self.mesh, self.steps = options, mesh, 0
        torch.manual_seed(0)
        self.model = model = Llama(options.vocabulary, options.width, options.layers, options.length)
        model.keep_stage(mesh["pp"].get_local_rank(), options.pp)
        model.to(mesh.device_type)
        if options.tp > 1:
            split_tensors(model, mesh["tp"])
        if options.cp > 1:
            split_positions(model, mesh["cp"])
        if options.fsdp * options.cp > 1:
            policy = MixedPrecisionPolicy(getattr(torch, options.dtype), torch.float32)
            for module in (*model.layers.values(), model):
                fully_shard(module, mesh=mesh["fsdp", "cp"]._flatten(), mp_policy=policy)
        prepare(model)
        self.optimizer = torch.optim.AdamW(model.parameters())
        if options.pp > 1:
            device, pipeline = model.angles.device, mesh["pp"]
            stage = PipelineStage(model, pipeline.get_local_rank(), options.pp, device, group=pipeline.get_group())
            self.schedule = Schedule1F1B(stage, MICROBATCHES, cross_entropy)

    def step(self) -> None:
        options, self.steps = self.options, self.steps + 1
        generator = torch.Generator().manual_seed(self.steps * options.fsdp + self.mesh["fsdp"].get_local_rank())
        text = torch.randint(options.vocabulary, (options.batch, options.length + 1), generator=generator)
        own = (part.chunk(options.cp, 1)[self.mesh["cp"].get_local_rank()] for part in (text[:, :-1], text[:, 1:]))
        ids, labels = (part.to(self.mesh.device_type).contiguous() for part in own)
        if options.pp == 1:
            cross_entropy(self.model(ids), labels).backward()
        elif self.mesh["pp"].get_local_rank() == 0:
            self.schedule.step(ids)
        else:
            self.schedule.step(target=labels)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        stage = f"optimizer {self.mesh['pp'].get_local_rank()}"
        return {"model": model, stage: optimizer, "steps": self.steps}

    def load(self, folder: str) -> None:
        dcp.load(state := self.state(), checkpoint_id=folder)
        model, optimizer, self.steps = state.values()
        set_state_dict(self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer)

    def checksum(self) -> str:
        """Of the weights, the optimizer's state and the random state on every rank."""
        leaves = tree_leaves(
            [list(self.model.parameters()), list(self.optimizer.state.values()), torch.get_rng_state()]
        )
        parts = (x.to_local() if isinstance(x, DTensor) else x for x in leaves)
        own = hashlib.sha256(b"".join(x.detach().cpu().numpy().tobytes() for x in parts)).hexdigest()
        return hashlib.sha256(repr(of_all_ranks(own)).encode()).hexdigest()


def of_all_ranks(value: object) -> list[Any]:
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def finish() -> None:
    # Kept until Python ends. Otherwise a thread of gloo may free it just then, which aborts the process.
    globals()["barrier"] = barrier = dist.barrier(async_op=True)
    barrier.wait()
    dist.destroy_process_group()


def main() -> None:
    options = parse()
    training = Training(options, start(options), flatstep.attach)
    if options.load:
        training.load(options.load)
    for _ in range(options.steps):
        training.step()
    if options.save:
        dcp.save(training.state(), checkpoint_id=options.save)
    checksum, counts = training.checksum(), of_all_ranks(flatstep.counts(training.model))
    if dist.get_rank() == 0:
        print(*counts, f"checksum {checksum}", sep="\n")
    finish()


if __name__ == "__main__":
    main()
