"""The built-in rewrites. Each is a module with `rewrite(program: Program) -> str`, which runs in a worker.

A rewrite reads any rank file, changes what it understands and leaves the rest. It proves nothing:
its result is a candidate like any other.
"""

# In the order in which they are tried: the module, and the idea for the header line.
REWRITES = {
    "bucket_gathers": "bucket gathers",
    "bucket_reductions": "bucket reductions",
    "clean_up": "clean up the graph",
    "fuse_pointwise": "fuse pointwise chains",
    "native_driver": "run matmuls, sums and attention from C++, in planned buffers",
    "direct_calls": "call ATen directly",
}


class NotApplicable(Exception):
    """The rewrite has nothing to offer this file. The message says why."""
