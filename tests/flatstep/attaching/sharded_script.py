"""Under torchrun: train a Llama under fully_shard, as torchtitan lays it out, and print what it ends on."""

import hashlib

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import flatstep

dist.init_process_group("gloo")
torch.manual_seed(0)
sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 40, "vocab_size": 64}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, attention_dropout=0.1, use_cache=False))
layers, policy = model.model.layers, MixedPrecisionPolicy(torch.bfloat16, torch.float32)
for module in (*layers, model):
    fully_shard(module, mp_policy=policy)
model = flatstep.attach(model)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for _ in range(10):
    ids = torch.randint(64, (2, 8))
    model(input_ids=ids, labels=ids).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
tensors = [*(param.full_tensor().detach() for param in model.parameters()), torch.get_rng_state()]
if dist.get_rank() == 0:
    print(flatstep.counts(model))
    print("checksum", hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest())
# Kept until Python ends. Otherwise a thread of gloo may free it just then, which aborts the process.
barrier = dist.barrier(async_op=True)
barrier.wait()
dist.destroy_process_group()
