"""Run a trial's Python beside a rank file and the tensors of its step. `prompts/snippets.md` says what it is given."""

import io
import linecache
import runpy
import signal
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from time import perf_counter, thread_time
from typing import Any

import torch

from bench.worker.values import Place, watching
from flatstep.files.rank_files import kit_beside
from flatstep.training.runtime.flat_step import FlatStep
from flatstep.workloads import batches, sharding
from flatten.jobs.rank import Rank
from flatten.jobs.stand_in_data import overwrite

_NAME = "snippet.py"


class _OutOfTime(BaseException):
    """It is no `Exception`, which the snippet might catch."""


class _Bounded(io.TextIOBase):
    """Keeps the start of what is written."""

    def __init__(self, most: int) -> None:
        self._kept, self._most, self._count = io.StringIO(), most, 0

    def write(self, text: str) -> int:
        self._kept.write(text[: max(self._most - self._count, 0)])
        self._count += len(text)
        return len(text)

    def __str__(self) -> str:
        cut = self._count - self._most
        return self._kept.getvalue() + (f"\n[{cut:,} more characters are not shown]\n" if cut > 0 else "")


def run_snippet(rank: Rank, code: str, seed: int, limit_s: float, most: int) -> dict[str, str]:
    """The limit is on this thread's time on the CPU, so the wait for a compiler does not count."""

    def stop(*_: object) -> None:
        if thread_time() > end:
            raise _OutOfTime

    scope, output, ending, last_words = _scope(rank, seed), _Bounded(most), "ran", ""
    linecache.cache[_NAME] = (len(code), None, code.splitlines(keepends=True), _NAME)
    end = thread_time() + limit_s
    signal.signal(signal.SIGPROF, stop)
    try:
        signal.setitimer(signal.ITIMER_PROF, 0.1, 0.1)
        with redirect_stdout(output), redirect_stderr(output), torch.no_grad():
            exec(compile(code, _NAME, "exec", dont_inherit=True), scope)
    except _OutOfTime:
        ending, last_words = "timeout", f"The snippet was stopped after {limit_s:.3g} s."
    except BaseException as error:
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if each.filename in (_NAME, str(rank.file))
        ]
        places = [f"line {each.lineno}, in {each.name}: {(each.line or '')[:200]}\n" for each in frames[-3:]]
        ending, last_words = "crash", "".join(places + traceback.format_exception_only(error))[:1800]
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return {"ending": ending, "output": f"{output}{last_words}".rstrip()}


def _scope(rank: Rank, seed: int) -> dict[str, Any]:
    assert isinstance(rank.step, FlatStep)
    if uncaptured := getattr(rank.module, "uncaptured_step", None):  # a graph's replay runs no line of the file
        rank.step = rank.step.running(uncaptured)

    def prepare() -> None:
        rank.prepare(seed, part="model")
        if not rank.halves:  # a recording has been replaced already, and a build function may load real data too
            tensors = [*map(sharding.local, rank.params.values()), *batches.tensors(rank.batch).values()]
            overwrite(tensors, torch.Generator().manual_seed(0))

    prepare()

    def values(function: str, call: int = 0) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}

        def see(place: Place, name: str, tensor: torch.Tensor) -> None:
            if (place.function, place.call) == (function, call):
                found[name] = tensor

        prepare()
        with watching(rank.file, see):
            rank.run()
        if not found:
            raise LookupError(f"The step names no tensor in call {call} of {function}.")
        return found

    kit = rank.file.with_name(kit_beside(rank.file.name))
    classes = {name: x for name, x in runpy.run_path(str(kit)).items() if "Library" in name} if kit.exists() else {}
    given = {"weights": rank.step.weights(), "batch": rank.step.conform(rank.batch), "values": values, "ms": _ms}
    return {"torch": torch} | classes | vars(rank.module) | given | {"__name__": "__main__"}


def _ms(function: Callable[..., object], *arguments: object) -> float:
    """The least of three calls."""
    times = []
    for _ in range(3):
        start = perf_counter()
        function(*arguments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(perf_counter() - start)
    return round(min(times) * 1e3, 4)
