"""Edits of a rank file, for tests that need a verdict which no timing noise can change."""

import textwrap

# The line that makes an incumbent slow. Taking it out is a gain of many times.
SLEEP = "    time.sleep(0.06)\n"


def wrapped(source, body, setup=""):
    """`source` with a new `step`, whose `body` may call `plain()` for the old one's results."""
    return (
        f"{source}\n\nplain_step = step\n{textwrap.dedent(setup)}\n\n"
        "def step(weights, batch, grad_loss, groups):\n"
        "    def plain():\n"
        "        return plain_step(weights, batch, grad_loss, groups)\n"
        f"{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    )


def slowed(source):
    marker = "grad_loss, groups):\n    "
    head, _, tail = source.rpartition(marker)
    return f"{head}grad_loss, groups):\n{SLEEP}    {tail}".replace("import torch\n", "import time\nimport torch\n", 1)


def slow_down(session):
    """Commit an incumbent that sleeps, and return it."""
    files = session.read(session.stored.optimized)
    files = files.carry_over(slowed(files.sources[0]))
    session.repository.commit(files.contents(session.stored.optimized), "Slow the step down")
    return files
