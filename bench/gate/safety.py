"""The inspection: a candidate steps with its memory watched, and a fault is traced to its line.

The checks themselves are in `bench.worker.safety`.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from bench.faults import FAULT_STATUS, tensor_of
from bench.result import Rejection
from bench.side import Allowance, Draw, Side
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.errors import some_of
from flatten.ir.results import Digests, differing
from flatten.store.rank_files import RankFiles
from flatten.workers.closing import Closing
from flatten.workers.team import TeamFailure

INSPECTED = ("ordinary", "ignored", "repeated", "low-row", "idle", "update-odd")
"""The stresses that lead a kernel to other addresses."""

_POISONS = 2
_SLOWDOWN = 10
_HANDLES_MEMORY = re.compile(r";|ctypes|data_ptr|cdll|\.kernel\(|empty|\btl\.")


class Sample(NamedTuple):
    """A draw, with the reference's digests for it where they are known."""

    draw: Draw
    expected: Digests | None = None


class Unsafe(Rejection):
    """The inspection has found a fault."""


def changes_memory_handling(incumbent: RankFiles, candidate: RankFiles) -> bool:
    """Whether a line that was added or removed is C++, or has to do with addresses or unwritten tensors."""
    old, new = (set(files.sources[0].splitlines()) for files in (incumbent, candidate))
    return any(map(_HANDLES_MEMORY.search, old ^ new))


class Inspection(Closing):
    """Of one candidate. Each method starts fresh processes, and raises `Rejection` if the candidate fails."""

    def __init__(self, session: Session, files: RankFiles, allowance: Allowance) -> None:
        self._open = ExitStack()
        self._session, self._files = session, files
        self._limit_s = allowance.setup_s and _SLOWDOWN * allowance.setup_s
        self._allowance = Allowance(resident_bytes=allowance.resident_bytes and 2 * allowance.resident_bytes)
        self._can_sanitize = False
        self._loading: Side | None = None

    def close(self) -> None:
        self._open.close()

    def load_ahead(self) -> None:
        """Have the kernels built with their checks while the caller does something else that is not timed."""
        if not self._loading:
            folder = self._open.enter_context(self._session.staged(self._files))
            self._loading = self._open.enter_context(Side(self._session, self._allowance))
            self._loading.team.send("inspector.load", folder=str(folder), name=self._files.name)

    def run(self, samples: Sequence[Sample]) -> None:
        """The samples take the poisons in turn."""
        with self._started() as side:
            for number, sample in enumerate(samples):
                self._inspect(side, sample, number % _POISONS)

    def sanitize(self) -> str:
        """If `run` met CUDA kernels and compute-sanitizer, run them under it. Returns a note for the feedback."""
        if not self._can_sanitize:
            return ""
        with self._started() as side:
            outcomes = self._call(side, Draw(new_seed()), "sanitize")
        if fault := next((each["fault"] for each in outcomes if "fault" in each), None):
            raise Unsafe("crash", fault)
        return next((f" {each['note']}" for each in outcomes if "note" in each), " compute-sanitizer found no fault.")

    @contextmanager
    def _started(self) -> Iterator[Side]:
        self.load_ahead()
        side, self._loading = self._loading, None
        assert side
        with self._open:
            try:
                side.team.receive(self._limit_s)
                yield side
            except TeamFailure as failure:
                if failure.status == FAULT_STATUS:
                    raise Unsafe("crash", str(failure).partition("\n")[2].strip()) from None
                if (failure.status or 0) < 0 or failure.cause == "device":
                    finding = f"The step uses memory outside its tensors, as it showed between guards. {failure}"
                    raise Unsafe("crash", finding) from None
                verdict = "over_memory" if failure.cause == "memory" else failure.kind
                raise Rejection(verdict, f"In the run that checks its use of memory: {failure}") from None

    def _call(self, side: Side, draw: Draw, method: str, **arguments: Any) -> list[Any]:
        side.team.call("prepare", self._limit_s, **draw._asdict())
        return side.team.call(f"inspector.{method}", self._limit_s, **arguments)

    def _inspect(self, side: Side, sample: Sample, poison: int) -> None:
        def run(**arguments: Any) -> list[Any]:
            return self._call(side, sample.draw, "run", poison=poison, **arguments)

        def digests(poisoned: list[int | str]) -> Digests:
            return [each["digests"] for each in run(poisoned=poisoned)]

        reports = run()
        self._can_sanitize = reports[0]["can_sanitize"]
        for rank, report in enumerate(reports):
            if report["damaged"] is not None:
                raise Unsafe("crash", run(suspect=report["damaged"])[rank].get("finding", report["finding"]))
        found = [each["digests"] for each in reports]
        if sample.expected and not differing(sample.expected, found):
            return
        unpoisoned = digests([])
        if changed := list(differing(unpoisoned, found)):
            if differing(unpoisoned, digests([])):
                raise Unsafe(
                    "mismatch", "The same inputs give other results each time, as a race or stale memory does."
                )
            suspects = list(dict.fromkeys(origin for each in reports for origin in each["origins"]))
            while len(suspects) > 1:
                half = suspects[: len(suspects) // 2]
                suspects = half if differing(unpoisoned, digests(half)) else suspects[len(half) :]
            origin = suspects[0]
            finding = (
                f"The step uses memory that nothing has written, in or beside {tensor_of(origin)}. "
                f"What that holds changes the {some_of(changed)}."
            )
            if origin and isinstance(origin, int):
                finding += f"\nAt {side.team.call('inspector.quote', line=origin)[0]}"
            raise Unsafe("mismatch", finding)
        suspected = side.team.call("inspector.watch.unwritten_locals", self._limit_s)[0] if sample.expected else []
        if suspected:
            lines = [f"At {line}" for line in suspected[:3]]
            raise Unsafe("mismatch", "\n".join(["A kernel reads a local variable that nothing has written.", *lines]))
        if sample.expected:
            raise Rejection(
                "mismatch",
                f"With its tensors at other addresses, and its kernels built with checks, the step gave another "
                f"{some_of(list(differing(sample.expected, found)))}. Look for a buffer that is read before its "
                "first write, and for undefined behaviour in a kernel.",
            )
