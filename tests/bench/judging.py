"""A gate on a small workload, and what its tests share."""

import re

from bench.gate import open_gate
from bench.options import GateOptions
from tests.candidates import wrapped

OPTIONS = GateOptions(promote_runs=1, min_speedup=1.5, timeout=5, setup_timeout=60)
IMPATIENT = OPTIONS.updated(timeout=1.5)
"""For the tests that wait for a timeout."""
STATE = "cache, table = [], {}"
BIAS = "blocks.1.up.bias"


class Judge:
    def __init__(self, session, options=OPTIONS):
        self.session, self.gate = session, open_gate(session, options)
        self.files = session.read(session.stored.optimized)
        self.source = self.files.sources[0]

    def __call__(self, body, setup=""):
        return self.source_of(wrapped(self.source, body, setup))

    def source_of(self, source):
        assert source != self.source
        return self.gate.judge(self.files, self.files.carry_over(source))


def rejects(result, verdict, pattern):
    assert result.verdict == verdict, result.feedback
    assert re.search(pattern, result.feedback, re.S), result.feedback
    assert result.speedup is None
