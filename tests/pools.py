"""Workers that stay up for the whole test run, since launching torchrun takes seconds."""

import contextlib
import os
from unittest import mock

from agent.proposers.built_in import Rewrites
from bench.gate import Gate
from flatten.control.launcher import HF_PRELOADS, PRELOADS
from flatten.workers.pool import Pool
from tests.commands import PROJECT


def _libraries(target):
    """What the tests' models would otherwise import anew in every team. On a GPU, peft may query CUDA too early."""
    if target.world_size > 2:
        return ()
    return (*HF_PRELOADS, "peft") if str(target) == "cpu" else HF_PRELOADS


class _SharedPool(Pool):
    """Its workers get the same folder and variables, whichever test is the first to need them."""

    def __init__(self, target, threads, environment):
        libraries = _libraries(target) if threads == 1 else ()
        super().__init__(target, threads, (*PRELOADS, *Gate.PRELOADS, *Rewrites.PRELOADS, *libraries))
        self._environment = environment

    def fork(self, *arguments, **options):
        with contextlib.ExitStack() as stack:
            if not self.is_warm:
                stack.enter_context(contextlib.chdir(PROJECT))
                stack.enter_context(mock.patch.dict(os.environ, self._environment, clear=True))
            return super().fork(*arguments, **options)


class Pools(contextlib.ExitStack):
    """Keeps one pool for all targets of one size."""

    def __init__(self):
        super().__init__()
        self._pools, self._environment = {}, dict(os.environ)

    def of(self, stored):
        target, threads = stored.target, stored.settings.threads
        key = (target.hardware, target.world_size, target.one_card, threads)
        if key not in self._pools:
            self._pools[key] = self.enter_context(_SharedPool(target, threads, self._environment))
        return self._pools[key]

    def lent(self):
        """While this lasts, a command or an `Optimizer` in this process gets these workers, and launches none."""
        return mock.patch(
            "flatten.control.launcher.new_pool", lambda stored, *_: contextlib.nullcontext(self.of(stored))
        )
