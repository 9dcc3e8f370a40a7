"""Under torchrun, with 4 ranks: train a debug recipe with torchtitan's own trainer, and print what it ends on.

train.py KIND FOLDER STEPS. It resumes from a checkpoint in FOLDER, and saves one there at its end.
"""

import dataclasses
import hashlib
import json
import os
import random
import sys
from pathlib import Path

import on_a_cpu  # noqa: F401
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import validation
from torchtitan.config.loader import ConfigLoader
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention
from torchtitan.models.common.linear import Linear
from torchtitan.observability.logging import init_logger
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

import flatstep

VOCABULARY, LENGTH, LAYERS, LAST_STEP = 2048, 16, 2, 24
DEGREES = {
    "llama": {"data_parallel_shard_degree": 2},
    "moe": {"data_parallel_shard_degree": 2, "expert_parallel_degree": 2},  # torchtitan demands at least tp's
    "pipeline": {"pipeline_parallel_degree": 2, "num_pp_microbatches": 4},
    "context": {"context_parallel_degree": 2},
}

validation.validate_context_parallel = lambda *_: None  # it imports kernels that only a GPU needs


class Numbers(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, *, tokenizer_path):
        super().__init__()
        self.bos_id, self.eos_id = 0, 1

    def encode(self, text, add_bos=False, add_eos=False):
        return [*([0] if add_bos else []), *map(int, text.split()), *([1] if add_eos else [])]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def get_vocab_size(self):
        return VOCABULARY


def corpus_in(folder):
    chance, file = random.Random(0), folder / f"corpus{os.environ['RANK']}.jsonl"
    texts = (chance.choices(range(2, VOCABULARY), k=chance.randint(LENGTH // 2, 2 * LENGTH)) for _ in range(1024))
    file.write_text("".join(json.dumps({"text": " ".join(map(str, text))}) + "\n" for text in texts))
    return IndexedJsonlSource.Config(patterns=(str(file),))


def debug_recipe():
    degrees = {"tensor_parallel_degree": 2} | DEGREES[kind]
    if kind == "moe":
        return qwen3_moe_debug(LENGTH, parallelism=ParallelismConfig(**degrees))
    backend = "varlen" if kind == "llama" else "flex"
    config = llama3_debugmodel(
        LENGTH * (1 + (kind == "context")), parallelism=ParallelismConfig(**degrees), attn_backend=backend
    )
    if kind == "pipeline":
        for _, linear, _, _ in config.model.traverse(Linear.Config):
            linear.inplace_wgrad_accum = False
    if kind == "context":
        gathering = {FlexInnerAttention: AllGatherKVFlexInnerAttention}
        return apply_transforms(config, [ContextParallelTransform(inner_attention_map=gathering)])
    return config


def recipe():
    config = debug_recipe()
    config.model.layers = config.model.layers[:LAYERS]
    config.training.steps, config.optim.lr_scheduler.total_steps = steps, LAST_STEP
    config.tokenizer, packing = Numbers.Config(), config.dataloader.dataset
    config.dataloader.dataset = dataclasses.replace(
        packing, dataset=dataclasses.replace(packing.dataset, source=corpus_in(folder))
    )
    config.dataloader.max_num_documents = config.dataloader.max_num_documents or 24
    config.hf_assets_path = config.dump_folder = str(folder)
    config.checkpointer = CheckpointManager.Config(last_save_model_only=False)
    config.debug.seed, config.debug.deterministic = 0, True
    config.debug.distinct_seed_mesh_axes = ["dp_shard", "tp"]  # on a CPU, all shards would otherwise start equal
    config.comm.train_timeout_seconds = config.comm.init_timeout_seconds = 1200
    return config


def checksum(engine):
    states = [list(optimizer.state.values()) for optimizer in engine.optim.optimizers]
    leaves = tree_leaves([[dict(part.state_dict()) for part in engine.model_parts], states, torch.get_rng_state()])
    parts = ((x.to_local() if isinstance(x, DTensor) else x).detach().reshape(-1).view(torch.uint8) for x in leaves)
    dist.all_gather_object(found := [None] * 4, hashlib.sha256(b"".join(x.numpy().tobytes() for x in parts)).digest())
    return hashlib.sha256(b"".join(found)).hexdigest()


kind, folder, steps = sys.argv[1], Path(sys.argv[2]).resolve(), int(sys.argv[3])
folder.mkdir(exist_ok=True)
init_logger()
trainer = ConfigLoader().load(["--module", __name__, "--config", "recipe"]).build()
for part in trainer.engine.model_parts:
    for module in (module for module in part.modules() if isinstance(module, FSDPModule)):
        module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale while it sums
    flatstep.attach(part)
trainer.train()
found = checksum(trainer.engine)
if dist.get_rank() == 0:
    print(flatstep.counts(part), "checksum", found)
trainer.close()
barrier = dist.barrier(async_op=True)  # it is kept, or a thread of gloo may free it while Python ends
barrier.wait()
dist.destroy_process_group()
