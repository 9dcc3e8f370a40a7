"""What the gate learns from the baseline, before any candidate: the device, the memory and the stresses."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from bench import mfu
from bench.gate.sizes import largest_draw, proven_draws
from bench.side import Allowance, Draw, Side, call_together
from flatstep.files.manifest import Manifest
from flatstep.files.results import differing
from flatstep.files.size import Point
from flatten.control.launcher import new_seed
from flatten.control.progress import counted
from flatten.control.session import Session
from flatten.ir.stresses import (
    IN_FULL,
    LEAST_LOSS,
    NOT_FINITE,
    SCALES,
    STRESSES,
    UPDATE_STRESSES,
    Aim,
    describe,
    has_reached,
    is_aimed,
    part_under,
)
from flatten.workers.team import TeamFailure

_MEMORY_MARGIN_BYTES = 256 << 20
_MOST_DRAWS = 12
# The free memory must hold the other side's weights, a step of each side, and the outputs that the gate keeps.
_PEAKS_OF_TWO_SIDES = 2.5


@dataclass
class Findings:
    """What the baseline has shown. It holds for as long as the files, the model and the machine stay the same."""

    conditions: dict[str, Any]
    peak: mfu.Peak
    step_s: float
    peak_bytes: int
    is_costly: bool
    skipped: tuple[str, ...] = ()
    """The layers that a short step leaves out. There are none if all checks are made on the whole step."""
    aims: dict[str, tuple[Aim, ...]] = field(default_factory=dict)
    """Of each stress that the model can run."""
    absorbed: list[str] = field(default_factory=list)
    """The stresses that never reach the model's loss, so that drawing again is no use."""
    other_branches: list[Draw] = field(default_factory=list)
    """For each `expect` of the baseline that a stress made fail, a draw that does so."""
    notes: list[str] = field(default_factory=list)
    """What the user should know of all this."""
    equals_eager: bool = False
    """Whether eager has made each of the stresses too, and has given the baseline's bits."""

    def draws(self, stress: str, aims: tuple[Aim, ...] | None = None) -> list[Draw]:
        """New draws with `stress`. They are tried in turn until one reaches the reference's loss."""
        count = _MOST_DRAWS if stress in LEAST_LOSS and stress not in self.absorbed else 1
        aims = self.aims.get(stress, ()) if aims is None else aims
        part = part_under(stress) if self.is_costly else "both"
        return [Draw(new_seed(), stress, aims, part=part, may_skip=stress not in IN_FULL) for _ in range(count)]


@dataclass(kw_only=True)
class Survey(Findings):
    """The findings, and what follows from them with the memory that is free today."""

    stresses: list[str]
    """Those that candidates are checked on."""
    memory_budget_bytes: int
    growth_cap_bytes: int
    """How far a rank's resident memory may grow. A GPU's allocator needs no cap: it fails by itself."""
    take_turns: bool
    has_spare_room: bool
    """Whether a third side fits beside the two."""

    @classmethod
    def of(cls, findings: Findings, session: Session, free_bytes: int, max_memory: int | None) -> "Survey":
        """`free_bytes` are left on the device while it holds one side's weights."""
        stored, peak_bytes = session.stored, findings.peak_bytes
        ranks = stored.machines.ranks_each(stored.target)
        budget_bytes = max_memory or with_margin(peak_bytes)
        cap_bytes = int(0.8 * psutil.virtual_memory().available) // ranks
        if stored.target.device_type == "cpu":
            cap_bytes = min(cap_bytes, budget_bytes + (1 << 30))  # with room for held outputs and loaded libraries
        peaks_that_fit = _peaks_that_fit(session, free_bytes, peak_bytes)
        return cls(
            **vars(findings),
            stresses=list(findings.aims),
            memory_budget_bytes=budget_bytes,
            growth_cap_bytes=cap_bytes,
            take_turns=peaks_that_fit < _PEAKS_OF_TWO_SIDES,
            has_spare_room=peaks_that_fit > 2 * _PEAKS_OF_TWO_SIDES,
        )


def survey(
    session: Session, manifest: Manifest, skippable: tuple[str, ...], beside_eager: bool
) -> tuple[Findings, int]:
    """Also gives the device's free bytes. Raises `TeamFailure` if the baseline does not run on ordinary weights.

    With `beside_eager`, eager makes each stress at the same time, where there is room for it.
    """
    stored = session.stored
    with session.staged(session.read(stored.flattened)) as folder:
        with Side(session, Allowance()) as side:
            conditions = side.team.call("setup.conditions")[0]
            peak = mfu.choose_peak(manifest, conditions["device"], stored.settings.peak_tflops)
            peak = peak or mfu.Peak(session.measured_peak_tflops(side.team, manifest.compute_dtype), "measured")
            side.load(folder)
            draws = [*proven_draws(manifest.sizes), Draw(new_seed()), Draw(new_seed())]
            draws = [largest_draw(manifest.sizes, is_timed=False), draws[-1]] if manifest.is_costly else draws
            calls = [side.call(draw) for draw in counted(session.status, "Measuring the baseline's memory", draws)]
            free_bytes = side.release()
        peak_bytes = max(call.peak_bytes for call in calls)
        findings = Findings(conditions, peak, calls[-1].seconds, peak_bytes, manifest.is_costly, skippable)
        has_room = _peaks_that_fit(session, free_bytes, peak_bytes) >= _PEAKS_OF_TWO_SIDES
        findings.equals_eager = beside_eager and has_room and session.can_overlap
        with _Stresser(session, folder, findings, manifest.cheap_sizes) as stresser:
            stresser.find_stresses(manifest)
    return findings, free_bytes


def with_margin(peak_bytes: int) -> int:
    """The memory that a candidate may take where its reference takes `peak_bytes`."""
    return peak_bytes + max(peak_bytes // 10, _MEMORY_MARGIN_BYTES)


def dropped(stress: str) -> str:
    """The note for a stress that the model does not run."""
    inputs = f"{stress} weights" if stress in (*SCALES, "nonfinite") else f"the inputs of the stress `{stress}`"
    return f"The model does not run on {inputs}, so candidates are not checked on them"


def _peaks_that_fit(session: Session, free_bytes: int, peak_bytes: int) -> float:
    stored = session.stored
    sharers = stored.machines.ranks_each(stored.target) if stored.target.ranks_share_memory else 1
    return free_bytes / max(sharers * peak_bytes, 1)


class _Stresser(ExitStack):
    """Tries each stress on the baseline, and fills in the findings. A side that a stress has ended starts anew."""

    def __init__(self, session: Session, folder: Path, findings: Findings, sizes: Point | None) -> None:
        self._sizes = sizes
        super().__init__()
        self._session, self._folder, self._findings = session, folder, findings
        self._sides: list[Side] = []
        self._branches: dict[str, Draw] = {}

    def find_stresses(self, manifest: Manifest) -> None:
        """Each stress that the model runs, with those of its aims that the model accepts together."""
        findings = self._findings
        if (findings.skipped or findings.equals_eager) and not self._runs("ordinary", ()):
            self._branches.clear()
            findings.skipped = ()
        found = self._started()[0].team.call("find_aims")[0]
        wanted = [stress for stress in STRESSES if found.get(stress) or not is_aimed(stress)]
        for stress in counted(self._session.status, "Trying rare inputs on the baseline", wanted):
            aims = tuple(Aim(*aim) for aim in found.get(stress, ()))
            if self._runs(stress, aims):
                findings.aims[stress] = aims
            elif len(aims) > 1 and stress != "idle" and (fewer := self._accepted_aims(stress, aims)):
                findings.aims[stress] = fewer
            else:
                findings.notes.append(dropped(stress))
        updates = UPDATE_STRESSES if manifest.update else {}
        findings.aims |= dict.fromkeys(updates, ())
        findings.other_branches = list(self._branches.values())
        # The baseline is known to run on the rest, so they only serve to compare it with eager.
        rest = [draw for stress in updates for draw in findings.draws(stress)]
        if not self._session.has_flattened:
            rest += [draw._replace(part="model") for draw in proven_draws(manifest.sizes)]
        for draw in counted(self._session.status, "Comparing the baseline with eager", rest):
            if findings.equals_eager and not self._runs_on([draw]):
                findings.equals_eager = False

    def _started(self) -> list[Side]:
        """The baseline's side, and after it eager's for as long as that agrees."""
        if not self._sides:
            count, skipped = 2 if self._findings.equals_eager else 1, self._findings.skipped
            self._sides = [self.enter_context(Side(self._session, Allowance(), skipped=skipped)) for _ in range(count)]
            self._sides[0].load(self._folder)
        return self._sides[: 2 if self._findings.equals_eager else 1]

    def _accepted_aims(self, stress: str, aims: tuple[Aim, ...]) -> tuple[Aim, ...]:
        kept: tuple[Aim, ...] = ()
        for aim in aims:
            if (*kept, aim) != aims and self._runs(stress, (*kept, aim)):
                kept += (aim,)
        return kept

    def _runs(self, stress: str, aims: tuple[Aim, ...]) -> bool:
        return self._runs_on([draw._replace(sizes=self._sizes) for draw in self._findings.draws(stress, aims)])

    def _runs_on(self, draws: list[Draw]) -> bool:
        """The draws have one stress, and are tried until one reaches the loss."""
        findings, baseline, (_, stress, aims, *_) = self._findings, self._started()[0], draws[0]
        try:
            for draw in draws:
                ours, *eager = call_together(self._started(), draw)
                if eager and (ours.complaint or differing(eager[0].digests, ours.digests)):
                    findings.equals_eager = False  # the gate's own checks then say how they differ
                if has_reached(stress, baseline.team.call("last_loss")):
                    return True
        except TeamFailure as failure:  # the model branches on such inputs, or asserts against them
            self.close()
            self._sides = []
            if failure.team is not baseline.team:
                findings.equals_eager = False
                return self._runs_on(draws)
            if failure.cause == "branch":
                self._branches.setdefault(str(failure), draw)
            return False
        findings.absorbed.append(stress)
        if stress in NOT_FINITE:
            findings.notes.append(f"The loss stayed finite on {_MOST_DRAWS} draws like this: {describe(stress, aims)}")
        return True
