"""Take the waits out of a rank file, one at a time."""

import re

_WAITS = {r"[\w.]+\.wait\(\)|side_stream\.wait_stream\(.*\)": "pass", r"c10d\.wait_tensor\.default\((\w+)\)": r"\1"}


def without_each_wait(source):
    """The number of the wait's line, and the file without it. All other lines, and each `del`, stay where they are."""
    for pattern, nothing in _WAITS.items():
        for wait in re.finditer(pattern, source):
            mutant = source[: wait.start()] + wait.expand(nothing) + source[wait.end() :]
            yield source.count("\n", 0, wait.start()) + 1, mutant


def quoted_lines(feedback):
    """The code of each line of the rank file that the feedback names."""
    return re.findall(r"_rank\d\.py, line \d+: (.*)", feedback)
