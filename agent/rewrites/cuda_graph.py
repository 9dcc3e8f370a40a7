"""Capture the step as a CUDA graph, and replay that. It has not run on hardware."""

import re

from agent.compiler.program import Program
from agent.rewrites import NotApplicable

_STEP = '''\
captured = {}


def step(weights, batch, grad_loss, groups):
    """Replay a graph of `uncaptured_step`. A graph holds addresses, so weights that move mean a new one."""
    if "addresses" not in captured:  # libraries and communicators set themselves up, which no capture may do
        captured["addresses"] = None
        return uncaptured_step(weights, batch, grad_loss, groups)
    addresses = [weight.data_ptr() for weight in weights.values()]
    if addresses != captured["addresses"]:
        captured.clear()
        graph, own_batch, own_grad = torch.cuda.CUDAGraph(), {k: x.clone() for k, x in batch.items()}, grad_loss.clone()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = uncaptured_step(weights, own_batch, own_grad, groups)
        captured.update(addresses=addresses, graph=graph, batch=own_batch, grad_loss=own_grad, outputs=outputs)
    for name, tensor in batch.items():
        captured["batch"][name].copy_(tensor)
    captured["grad_loss"].copy_(grad_loss)
    captured["graph"].replay()
    loss, grads = captured["outputs"]
    return loss.clone(), {name: grad.clone() for name, grad in grads.items()}  # the next replay overwrites them'''

_READS_THE_DEVICE = re.compile(r"_local_scalar_dense|\.item\(|\.tolist\(|nonzero|masked_select|\bexpect\(|# .*\[.*\?")


def rewrite(program: Program) -> str:
    if program.device_type != "cuda":
        raise NotApplicable("it is for CUDA")
    step = program.definitions.get("step")
    if not step or "CUDAGraph" in program.source or not {"captured", "uncaptured_step"}.isdisjoint(program.namespace):
        raise NotApplicable("step is no longer a plain function")
    if found := _READS_THE_DEVICE.search(program.source):
        line = program.source.count("\n", 0, found.start()) + 1
        raise NotApplicable(f"line {line} depends on values that are on the device, which a graph cannot wait for")
    program.replace(step, program.text_of(step).replace("def step(", "def uncaptured_step(", 1) + f"\n\n\n{_STEP}")
    return program.render()
