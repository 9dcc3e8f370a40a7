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
from flatstep.errors import some_of
from flatstep.files.rank_files import RankFiles
from flatstep.files.results import Digests, differing
from flatten.control.launcher import new_seed
from flatten.control.progress import counted
from flatten.control.session import Session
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


@contextmanager
def _as_rejections() -> Iterator[None]:
    try:
        yield
    except TeamFailure as failure:
        if failure.status == FAULT_STATUS:
            raise Unsafe("crash", str(failure).partition("\n")[2].strip()) from None
        if (failure.status or 0) < 0 or failure.cause == "device":
            finding = f"The step uses memory outside its tensors, as it showed between guards. {failure}"
            raise Unsafe("crash", finding) from None
        verdict = "over_memory" if failure.cause == "memory" else failure.kind
        raise Rejection(verdict, f"In the run that checks its use of memory: {failure}") from None


class Inspection(Closing):
    """Of one candidate. Each method starts fresh processes, and raises `Rejection` if the candidate fails."""

    def __init__(self, session: Session, files: RankFiles, allowance: Allowance) -> None:
        self._open = ExitStack()
        self._session, self._files = session, files
        self._limit_s = allowance.setup_s and _SLOWDOWN * allowance.setup_s
        self._allowance = Allowance(resident_bytes=allowance.resident_bytes and 2 * allowance.resident_bytes)
        self._has_cuda_kernels = self._can_sanitize = False
        self._loading: dict[tuple[str, ...], Side] = {}
        self._loaded: set[Side] = set()

    def close(self) -> None:
        self._loading.clear()
        self._open.close()

    def load_ahead(self, skipped: tuple[str, ...] = ()) -> None:
        """Have the kernels built with their checks while the caller does something else that is not timed."""
        if skipped not in self._loading:
            folder = self._open.enter_context(self._session.staged(self._files))
            side = self._open.enter_context(Side(self._session, self._allowance, skipped=skipped))
            side.team.send("inspector.load", folder=str(folder), name=self._files.name)
            self._loading[skipped] = side

    def wait_until_loaded(self) -> None:
        """For a caller that is about to time something."""
        with _as_rejections():
            for side in self._loading.values():
                self._wait_for(side)

    def run(self, samples: Sequence[Sample], skipped: tuple[str, ...] = ()) -> None:
        """The samples take the poisons in turn. Their calls have left out the `skipped` layers."""
        with self._started(skipped) as side:
            for number, sample in enumerate(counted(self._session.status, "Watching the use of memory", samples)):
                self._inspect(side, sample, number % _POISONS)

    def run_beside(self, whole: Sample, short: Sequence[Sample], skipped: tuple[str, ...], at_once: bool) -> None:
        """Inspect the `short` steps and one `whole` step, whose memory may be laid out in another way."""
        if not at_once:
            self.run(short, skipped)
            return self.run([whole])
        with self._started() as side:
            side.team.call("prepare", self._limit_s, **whole.draw._asdict())
            side.team.send("inspector.run", poison=0)
            self.run(short, skipped)
            self._inspect(side, whole, 0, side.team.receive(self._limit_s))

    def sanitize(self) -> str:
        """If `run` met CUDA kernels and compute-sanitizer, run them under it. Returns a note for the feedback."""
        if not self._has_cuda_kernels:
            return ""
        warning = "Warning: compute-sanitizer is not on PATH or in CUDA_HOME, so it has not checked the kernels."
        if self._can_sanitize:
            self._session.status("Running the kernels under compute-sanitizer")
            with self._started() as side:
                outcomes = self._call(side, Draw(new_seed()), "sanitize")
            if fault := next((each["fault"] for each in outcomes if "fault" in each), None):
                raise Unsafe("crash", fault)
            if not (warning := next((each["note"] for each in outcomes if "note" in each), "")):
                return " compute-sanitizer found no fault."
        self._session.say(warning)
        return f" {warning}"

    @contextmanager
    def _started(self, skipped: tuple[str, ...] = ()) -> Iterator[Side]:
        self.load_ahead(skipped)
        with self._loading.pop(skipped) as side, _as_rejections():
            self._wait_for(side)
            yield side

    def _wait_for(self, side: Side) -> None:
        if side not in self._loaded:
            side.team.receive(self._limit_s)
            self._loaded.add(side)

    def _call(self, side: Side, draw: Draw, method: str, **arguments: Any) -> list[Any]:
        side.team.call("prepare", self._limit_s, **draw._asdict())
        return side.team.call(f"inspector.{method}", self._limit_s, **arguments)

    def _inspect(self, side: Side, sample: Sample, poison: int, reports: list[Any] | None = None) -> None:
        """`reports` are those of the first run, if that has been made already."""

        def run(**arguments: Any) -> list[Any]:
            return self._call(side, sample.draw, "run", poison=poison, **arguments)

        def digests(poisoned: list[int | str]) -> Digests:
            return [each["digests"] for each in run(poisoned=poisoned)]

        reports = reports or run()
        self._has_cuda_kernels |= reports[0]["has_cuda_kernels"]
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
