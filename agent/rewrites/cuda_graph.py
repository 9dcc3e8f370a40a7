"""Capture the step as a CUDA graph, and replay that."""

import ast

from agent.compiler import NotApplicable
from agent.compiler.program import Program

_STEP = '''\
import weakref

captured = {}


def step(weights, batch, grad_loss, groups):
    """Replay a graph of `uncaptured_step`. A graph holds addresses, so weights that move mean a new one."""
    if not captured:  # libraries and communicators set themselves up, which no capture may do
        release()
        return uncaptured_step(weights, batch, grad_loss, groups)
    addresses = [weight.data_ptr() for weight in weights.values()]
    if addresses != captured["addresses"] or not take_back_memory():
        release()
        capture(weights, {name: x.clone() for name, x in batch.items()}, grad_loss.clone(), groups)
        captured["addresses"] = addresses
    for name, tensor in batch.items():
        captured["batch"][name].copy_(tensor)
    captured["grad_loss"].copy_(grad_loss)
    captured["graph"].replay()
    loss, grads = captured["loss"].clone(), {}
    for name, (storage, dtype, layout) in captured["grads"].items():
        grads[name] = loss.new_empty(0, dtype=dtype).set_(storage, *layout)
    captured["lent"] = list(map(weakref.ref, grads.values()))
    return loss, grads


def take_back_memory():
    """Gradients are lent in the graph's own memory. Those that are still held, as in accumulation, move out.

    A view of one cannot be found. If there is such, the memory stays with it, and this returns False.
    """
    for reference in captured["lent"]:
        if (grad := reference()) is not None:
            grad.data = grad.clone()
    return all(torch._C._storage_Use_Count(storage._cdata) == 1 for storage, *_ in captured["grads"].values())


def capture(weights, batch, grad_loss, groups):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        loss, grads = uncaptured_step(weights, batch, grad_loss, groups)
    captured.update(graph=graph, batch=batch, grad_loss=grad_loss, loss=loss, grads={}, lent=[])
    for name, grad in grads.items():
        captured["grads"][name] = grad.untyped_storage(), grad.dtype, (grad.storage_offset(), grad.shape, grad.stride())


def release():
    """Give up the graph and its memory. The next call captures again."""
    captured.clear()
    captured["addresses"] = None'''

_FOR_THE_COMMONEST = '''\
calls_by_size = {}


def step(weights, batch, grad_loss, groups):
    """Only the commonest size has a graph, so memory does not grow with the number of sizes."""
    shapes = tuple(x.shape for x in batch.values())
    calls_by_size[shapes] = calls_by_size.get(shapes, 0) + 1
    if calls_by_size[shapes] > 2 * calls_by_size.get(captured.get("shapes"), 1):
        release()
        captured["shapes"] = shapes
    has_graph = shapes == captured.get("shapes")
    results = (graphed_step if has_graph else uncaptured_step)(weights, batch, grad_loss, groups)
    if has_graph:
        captured["shapes"] = shapes
    return results'''

_NEW_NAMES = ("calls_by_size", "graphed_step", "captured", "capture", "release", "take_back_memory", "uncaptured_step")
_READS_VALUES = ("_local_scalar_dense", "item", "tolist", "nonzero", "masked_select", "equal")
_NEEDS_THE_HOST = (*_READS_VALUES, "get_rng_state", "set_rng_state")


def rewrite(program: Program) -> str:
    if program.device_type != "cuda":
        raise NotApplicable("it is for CUDA")
    if program.has_halves:
        raise NotApplicable("a script may call forward twice before a backward, and a graph has one set of activations")
    step = program.definitions.get("step")
    if not step or "CUDAGraph" in program.source or not program.namespace.keys().isdisjoint(_NEW_NAMES):
        raise NotApplicable("step is no longer a plain function")
    reads = (node.lineno for node in ast.walk(program.tree) if isinstance(node, ast.expr) and _needs_the_host(node))
    if lines := [*program.varying_lines, *reads]:
        raise NotApplicable(
            f"line {min(lines)} depends on values that the host must read, which a graph cannot wait for"
        )
    parts = [program.text_of(step).replace("def step(", "def uncaptured_step(", 1), _STEP]
    if program.sizes.names and not program.namespace.keys().isdisjoint(("dist", "c10d")):
        raise NotApplicable(
            "ranks may meet different sizes, and would then capture their collectives at different times"
        )
    if program.sizes.names:
        parts[1:] = _STEP.replace("def step(", "def graphed_step("), _FOR_THE_COMMONEST
    program.replace(step, "\n\n\n".join(parts))
    return program.render()


def _needs_the_host(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=name):
            return name in _NEEDS_THE_HOST
        case ast.Call(ast.Name("expect")):
            return True
    return False
