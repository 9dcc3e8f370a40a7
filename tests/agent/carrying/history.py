"""Promotions to carry over, whose gains no timing noise can change."""

from bench.promotion import promote
from bench.result import Result

STEP = "grad_loss, groups):\n"
SLEEPS = [f"    time.sleep(0.0{digit})  # {name}\n" for digit, name in ((4, "first"), (2, "second"), (1, "third"))]

# Each as its idea, the old text and the new.
PATCHES = [
    ("check the rows", SLEEPS[0], '    rows = batch["x"].view(-1, 5)\n'),
    ("use the rows", SLEEPS[1], "    rows.view(-1)\n"),
    ("spell the size out", SLEEPS[2], '    assert len(batch["x"]) == len("sixsix"), "not six rows"\n'),
]


def sleeping(source):
    head, marker, tail = source.rpartition(STEP)
    return (head + marker + "".join(SLEEPS) + tail).replace("import torch\n", "import time\nimport torch\n", 1)


def promote_edit(session, idea, old, new):
    """As `bench --promote` does once the gate has agreed."""
    files = session.read(session.stored.optimized)
    assert old in files.sources[0]
    result = Result(verdict="faster", feedback="Byte-equal.", speedup=2, mfu=1)
    promote(session, files, files.carry_over(files.sources[0].replace(old, new)), result, idea)
