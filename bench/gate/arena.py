"""Start the two sides of a comparison in fresh processes, and say whose fault it is when one of them fails."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from bench.gate.duel import Duel, Unexplained
from bench.gate.survey import Survey
from bench.result import Rejection
from bench.side import Allowance, Draw, Side, load_together
from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import RankFiles
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.workers.team import TeamFailure


class Borderline(Exception):
    """On this stress the model runs as traced on some draws only, and the survey met one of those."""


class UnservedSize(Exception):
    """The incumbent does not run at a size that was drawn, so that size says nothing of the candidate."""


class ReferenceFailed(FlatstepError):
    """The incumbent or the eager model has failed, so there is nothing to hold the candidate to."""


class _DeviceFault(Exception):
    """The candidate's GPU faulted, on `draw` if that is known."""

    def __init__(self, message: str, draw: Draw | None) -> None:
        super().__init__(message)
        self.draw = draw


@dataclass(frozen=True)
class Arena:
    """A candidate and its reference, which can meet in any number of duels."""

    session: Session
    manifest: Manifest
    survey: Survey
    reference: RankFiles | None
    """None is eager."""
    candidate: RankFiles
    allowance: Allowance
    reference_allowance: Allowance

    @contextmanager
    def duel(self, skipped: tuple[str, ...] = (), is_measured: bool = True) -> Iterator[Duel]:
        """Both sides leave out the `skipped` layers. The candidate's failures become rejections.

        Sides whose time and memory are not measured get a quicker heap, whose peak also counts its gaps.
        """
        try:
            with self._both_sides(skipped, is_measured) as duel:
                yield duel
        except _DeviceFault as fault:
            raise Rejection("crash", self._locate(fault)) from None

    def _allowance_of(self, skipped: tuple[str, ...]) -> Allowance:
        """The budget comes from the whole step, and a short one also runs at the far ends of the ranges."""
        cap_bytes = self.allowance.resident_bytes
        return replace(self.allowance, resident_bytes=2 * cap_bytes) if skipped and cap_bytes else self.allowance

    def _locate(self, fault: _DeviceFault) -> str:
        """Kernels run after their line has returned, so a later line reports a fault. Repeat it, waiting for each."""
        session = self.session
        with session.staged(self.candidate) as folder, Side(session, self.allowance, blocking_launches=True) as side:
            try:
                side.load(folder)
                for _ in range(2):
                    side.call(fault.draw or Draw(new_seed()))
            except TeamFailure as failure:
                return f"{failure}\nThis is from a second run with blocking launches, so it names the line at fault."
        return f"{fault}\nThe line may be a later one. With blocking launches it did not happen, which suggests a race."

    @contextmanager
    def _both_sides(self, skipped: tuple[str, ...], is_measured: bool) -> Iterator[Duel]:
        session, sizes, reference = self.session, self.manifest.sizes, self.reference
        with ExitStack() as stack:
            side = partial(Side, session, skipped=skipped, is_measured=is_measured)
            ours = stack.enter_context(side(self.reference_allowance))
            theirs = stack.enter_context(side(self._allowance_of(skipped)))
            try:
                given = {ours: reference, theirs: self.candidate}
                load_together({each: stack.enter_context(session.staged(x)) for each, x in given.items() if x})
                yield Duel(ours, theirs, session, self.survey.take_turns, self.manifest.is_costly)
            except TeamFailure as failure:
                # A model may refuse a draw. Against eager, only a branch shows that it is not the files' fault.
                is_ours = failure.team is ours.team
                draw = ours.unfinished if is_ours and failure.cause in ("branch", "code", "device") else None
                if not reference and failure.cause == "branch":
                    draw = theirs.unfinished
                if draw and draw.stress not in ("ordinary", "moved"):
                    raise Borderline(draw.stress) from None
                if draw and sizes and draw.sizes not in (None, *sizes.corners, *sizes.mix):
                    raise UnservedSize from None
                # Where the sides share a device, either may be the one to find it full.
                if failure.cause == "memory" and reference:
                    raise Rejection("over_memory", str(failure)) from None
                if is_ours and session.pool.is_warm:
                    raise ReferenceFailed(
                        f"The {'incumbent' if reference else 'eager model'} failed. {failure}"
                    ) from None
                # NCCL's watchdog aborts a process whose GPU has faulted.
                has_died = (failure.kind, failure.cause) == ("crash", "silence")
                if failure.cause == "device" or (has_died and session.stored.target.device_type == "cuda"):
                    raise _DeviceFault(str(failure), theirs.unfinished) from None
                if has_died and (failure.status or 0) < 0:  # a spoilt heap can kill a later call than the one at fault
                    raise Unexplained("crash", str(failure), theirs.unfinished or Draw(new_seed())) from None
                raise Rejection(failure.kind, str(failure)) from None
