"""The names of a step's results, and which of them differ. `flatstep.workloads.results` collects the tensors."""

LOSS = "loss"
_GRADIENT = "gradient of "
OUTPUT = "output "
"""Before the name of a recorded model's output."""
LEFT_OUT = "left out"
"""The digest of an output that a call was free not to compute."""

Digests = list[dict[str, str]]
"""For each rank, the digest of each result."""


def gradient_of(parameter: str) -> str:
    return _GRADIENT + parameter


def input_named(kind: str, path: str) -> str:
    """The name of a parameter, a buffer or an entry of the batch, as a manifest's `written` stores it."""
    return f"{kind} {path}"


def buffer_named(path: str) -> str:
    return input_named("buffer", path)


def input_of(name: str) -> tuple[str, str]:
    """The kind and the path that `input_named` was given."""
    kind, _, path = name.partition(" ")
    return kind, path


def is_gradient(name: str) -> bool:
    return name.startswith(_GRADIENT)


def differing(expected: Digests, found: Digests) -> dict[str, list[int]]:
    """The ranks on which each result differs. An output that only `expected` leaves out has nothing to vouch for it."""
    ranks: dict[str, list[int]] = {}
    for rank, (ours, theirs) in enumerate(zip(expected, found, strict=True)):
        for name in ours | theirs:
            if theirs.get(name) not in (ours.get(name), LEFT_OUT):
                ranks.setdefault(name, []).append(rank)
    return ranks
