"""Tell whether a model is still the one that the gate has met before."""

import sys
from hashlib import sha256
from pathlib import Path
from types import FrameType
from typing import Any

from flatstep.workloads.digest import Digester
from flatten.jobs.rank import Rank
from flatten.jobs.setup import Setup


def fingerprint(setup: Setup, rank: Rank) -> str:
    """Make an eager step on a fixed draw, and name its conditions, its results and every file whose code it ran.

    The results alone would miss an edit that matters only on rare inputs, such as a clamp.
    """
    files: set[str] = set()

    def note_call(frame: FrameType, _event: str, _argument: Any) -> None:
        files.add(frame.f_code.co_filename)

    rank.prepare(0, part="model")
    sys.settrace(note_call)
    try:
        rank.run()
    finally:
        sys.settrace(None)
    digest = Digester(0, setup.mesh.device)
    results = {name: digest(tensor) for name, tensor in rank.results().items()}
    code = sorted(sha256(path.read_bytes()).hexdigest() for path in map(Path, files) if path.is_file())
    return sha256(repr((setup.conditions(), results, code, repr(rank.model))).encode()).hexdigest()
