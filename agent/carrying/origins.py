"""Where each promotion of a file came from: from built-in rewrites, or from which patches."""

import re

from flatstep.files.manifest import Manifest, Origin

# A manifest of format 1 has no origins, so they are read from the ideas in the header. These are that format's words.
_JOINED = re.compile(r"with (\d+) earlier: ")
_KEY_LENGTH = 60  # a header cuts a long idea short, and a joined one sooner
_REWRITES = [
    "keep activations in place of checkpointing",
    "bucket gathers",
    "bucket reductions",
    "prefetch gathers and overlap reductions",
    "fuse clipping and the optimizer's update",
    "clean up the graph",
    "recompute cheap values",
    "fuse cross-entropy",
    "fuse chains and norms",
    "call ATen directly",
    "fuse pointwise chains",
    "compute beside the collectives of tp and ep",
    "run matmuls and attention from C++",
    "replay a CUDA graph",
    "compute weight gradients on a side stream",
]


def origins(header: str, manifest: Manifest) -> list[Origin]:
    """One for each line of the header, the oldest first."""
    known = manifest.origins or {}
    return [known.get(line) or _read_from(line.partition("x: ")[2]) for line in reversed(header.splitlines())]


def _read_from(idea: str) -> Origin:
    if joined := _JOINED.match(idea):
        return Origin(key=idea[joined.end() :][:_KEY_LENGTH], idea=idea[joined.end() :], patches=1 + int(joined[1]))
    *whole, last = idea.split("; ")
    is_cut = bool(whole) and last.endswith("...")
    is_rewrite = all(each in _REWRITES for each in whole) and (is_cut or last in _REWRITES)
    return Origin(key=idea[:_KEY_LENGTH], idea=idea, patches=0 if is_rewrite else 1)
