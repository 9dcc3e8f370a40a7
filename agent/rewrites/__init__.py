"""The built-in rewrites. Each is a module with `rewrite(program: Program, ...) -> str`, run in a worker.

A rewrite reads any rank file, changes what it understands and leaves the rest. It proves nothing:
its result is a candidate like any other.
"""

from agent.compiler import NotApplicable
from flatten.config.target import Target

__all__ = ["REWRITES", "RIDE_ALONG", "NotApplicable", "rewrites_for"]

# In the order in which they are tried: the module, and the idea for the header line.
REWRITES = {
    "bucket_gathers": "bucket gathers",
    "bucket_reductions": "bucket reductions",
    "overlap_collectives": "prefetch gathers and overlap reductions",
    "clean_up": "clean up the graph",
    "recompute": "recompute cheap values",
    "fuse_cross_entropy": "fuse cross-entropy",
    "fuse_kernels": "fuse chains and norms",
    "direct_calls": "call ATen directly",
    "fuse_pointwise": "fuse pointwise chains",
    "delay_waits": "compute beside the collectives of tp and ep",
    "native_driver": "run matmuls and attention from C++",
    "cuda_graph": "replay a CUDA graph",
    "overlap_weight_gradients": "compute weight gradients on a side stream",
}

# A small gain takes the gate long to prove, so each of these goes with the next unless the two are rejected.
RIDE_ALONG = ("clean_up", "recompute", "fuse_cross_entropy", "fuse_kernels", "fuse_pointwise", "delay_waits")

_FOR_DATA_PARALLELISM = ("bucket_gathers", "bucket_reductions", "overlap_collectives")
_FOR_ONE_DEVICE = {
    **dict.fromkeys(("fuse_pointwise", "native_driver"), "cpu"),
    **dict.fromkeys(("recompute", "fuse_cross_entropy", "fuse_kernels", "cuda_graph"), "cuda"),
    "overlap_weight_gradients": "cuda",
}


def rewrites_for(target: Target) -> dict[str, str]:
    """Without those that are plainly for other targets."""
    return {
        name: idea
        for name, idea in REWRITES.items()
        if _FOR_ONE_DEVICE.get(name, target.device_type) == target.device_type
        and (target.data_ranks > 1 or name not in _FOR_DATA_PARALLELISM)
        and (target.tp > 1 or target.ep > 1 or name != "delay_waits")
    }
