"""A gate that runs nothing, for tests of what the loop does with a verdict."""

import re
from contextlib import contextmanager
from copy import copy
from unittest import mock

from bench.decision import PromotionRule
from bench.result import Profile, Result


def _seconds(files):
    return 0.001 + sum(map(float, re.findall(r"time\.sleep\(([\d.]+)\)", files.text)))


def _on(gate, session):
    (other := copy(gate))._session, other._built = session, set()
    return other


class ScriptedGate:
    """Reads the files of the `root` fixture. A step takes as long as it sleeps, and is wrong if its result is edited.

    Whatever else the loop asks of it comes from a real gate, which was opened once on the same workload.
    """

    PRELOADS = ()
    real = None

    def __init__(self, session, options, **_):
        self.rule = PromotionRule(options.promote_runs, options.min_speedup)
        self.session_for = lambda *_, **__: session
        self.try_out = lambda *arguments: _on(self.real, session).try_out(*arguments)

    def __getattr__(self, name):
        return getattr(self.real, name)

    def judge(self, incumbent, candidate):
        if "    return loss, grads\n" not in candidate.text:
            return Result(verdict="mismatch", feedback="The script says that the loss is wrong.")
        speedup = _seconds(incumbent) / _seconds(candidate)
        verdict = "faster" if speedup >= self.rule.min_speedup else "slower" if speedup < 1 else "inconclusive"
        figures = {"speedup": speedup, "interval": (0.999 * speedup, 1.001 * speedup), "run_speedups": [speedup]}
        return self.opening.model_copy(update={"verdict": verdict, "feedback": "Byte-equal.", **figures})

    def measure(self, files, timings=None):
        return self.opening

    def profile(self, files):
        return Profile(text="The script has no profile.")


@contextmanager
def judging_by_script(real):
    with (
        mock.patch.object(ScriptedGate, "real", real),
        mock.patch.multiple("agent.optimizer", open_gate=ScriptedGate, Gate=ScriptedGate),
    ):
        yield
