"""The built-in rewrites. Each is a module with `rewrite(program: Program, ...) -> str`, run in a worker.

A rewrite reads any rank file, changes what it understands and leaves the rest. It proves nothing:
its result is a candidate like any other.
"""

from agent.compiler import NotApplicable
from flatstep.files.target import Target

__all__ = ["JUDGED_ALONE", "KEEP_LAYOUTS", "NEED_NO_LAYOUTS", "REWRITES", "RIDE_ALONG", "NotApplicable", "rewrites_for"]

# In the order in which they are tried: the module, and the idea for the header line.
REWRITES = {
    "keep_activations": "keep activations in place of checkpointing",
    "bucket_gathers": "bucket gathers",
    "bucket_reductions": "bucket reductions",
    "overlap_collectives": "prefetch gathers and overlap reductions",
    "fuse_update": "fuse the optimizer's update",
    "clean_up": "clean up the graph",
    "skip_rows": "leave out the rows that the loss does not read",
    "recompute": "recompute cheap values",
    "fuse_cross_entropy": "fuse cross-entropy",
    "fuse_kernels": "fuse chains and norms",
    "direct_calls": "call ATen directly",
    "fuse_pointwise": "fuse pointwise chains",
    "delay_waits": "compute beside the collectives of tp and ep",
    "native_driver": "run matmuls and attention from C++",
    "keep_memory": "keep memory between steps",
    "cuda_graph": "replay a CUDA graph",
    "overlap_weight_gradients": "compute weight gradients on a side stream",
}

# A small gain takes the gate long to prove, so each of these goes with the next unless the two are rejected.
RIDE_ALONG = (
    "fuse_update",
    "clean_up",
    "skip_rows",
    "recompute",
    "fuse_cross_entropy",
    "fuse_kernels",
    "fuse_pointwise",
    "delay_waits",
)
# These may cost more time or memory than they are worth, which the others' gain must not hide or pay for.
JUDGED_ALONE = ("keep_activations", "overlap_weight_gradients")
# The file is not run for these, since they change none of the model's functions.
NEED_NO_LAYOUTS = ("fuse_update",)
# These make no new values, so the next rewrite needs no run of the file either.
KEEP_LAYOUTS = ("direct_calls", "native_driver")

_FOR_DATA_PARALLELISM = ("bucket_gathers", "bucket_reductions", "overlap_collectives")
_FOR_ONE_DEVICE = {
    **dict.fromkeys(("skip_rows", "fuse_pointwise", "native_driver", "keep_memory"), "cpu"),
    **dict.fromkeys(("recompute", "fuse_cross_entropy", "fuse_kernels", "cuda_graph"), "cuda"),
    "overlap_weight_gradients": "cuda",
}


def rewrites_for(
    target: Target, has_update: bool = False, has_memory_budget: bool = False, is_recorded: bool = False
) -> dict[str, str]:
    """Without those that are plainly for other workloads. Only a user who names a budget has memory to spend."""
    return {
        name: idea
        for name, idea in REWRITES.items()
        if _FOR_ONE_DEVICE.get(name, target.device_type) == target.device_type
        and ((target.data_ranks > 1 and not is_recorded) or name not in _FOR_DATA_PARALLELISM)
        and ((target.world_size if is_recorded else target.tp * target.ep) > 1 or name != "delay_waits")
        and (has_update or name != "fuse_update")
        and (is_recorded or name != "skip_rows")
        and (has_memory_budget or name != "keep_activations")
    }
