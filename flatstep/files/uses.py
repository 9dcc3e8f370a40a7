"""The names under which the halves of a recorded workload's file take tensors and give gradients.

Autograd adds a tensor's gradients up one use at a time, and the order decides the bits. So the backward half gives
one gradient for each use: `w`, `w#2` and so on. Autocast shares one cast of a weight between all that use it, even
outside the model, so that cast is a tensor of its own, `w:cast`. An argument of the model is `batch:x`.
"""

CAST, ARGUMENT = ":cast", "batch:"
SEED = "grad:"
"""In a recorded workload's batch, before the name of an output: the gradient that the script sent into it."""


def key_of(source: str, use: int) -> str:
    """`use` counts from 1."""
    return source if use == 1 else f"{source}#{use}"


def source_of(key: str) -> str:
    return key.partition("#")[0]


def owner_of(key: str) -> str:
    """The parameter or the argument that the gradient ends up in."""
    return source_of(key).removesuffix(CAST)
