"""What the gate learns from the baseline alone, before any candidate: the device, the memory and the stresses."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from bench import mfu
from bench.gate.sizes import proven_draws
from bench.side import Allowance, Draw, Side
from flatten.config.stresses import (
    LEAST_LOSS,
    NOT_FINITE,
    SCALES,
    STRESSES,
    UPDATE_STRESSES,
    Aim,
    describe,
    has_reached,
    is_aimed,
)
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.store.manifest import Manifest
from flatten.workers.team import TeamFailure

_MEMORY_MARGIN_BYTES = 256 << 20
_MOST_DRAWS = 12


@dataclass
class Survey:
    """What the baseline has shown about the device, the memory and the step's time."""

    conditions: dict[str, Any]
    peak: mfu.Peak
    stresses: list[str]
    """Those that the model can run."""
    step_s: float
    memory_budget_bytes: int
    growth_cap_bytes: int
    """How far a rank's resident memory may grow. A GPU's allocator needs no cap: it fails by itself."""
    take_turns: bool
    aims: dict[str, tuple[Aim, ...]] = field(default_factory=dict)
    absorbed: list[str] = field(default_factory=list)
    """The stresses that never reach the model's loss, so that drawing again is no use."""
    other_branches: list[Draw] = field(default_factory=list)
    """For each `expect` of the baseline that a stress made fail, a draw that does so."""
    has_spare_room: bool = False
    """Whether a third side fits beside the two."""

    def draws(self, stress: str) -> list[Draw]:
        """New draws with `stress`. They are tried in turn until one reaches the reference's loss."""
        return _draws(stress, self.aims.get(stress, ()))[: 1 if stress in self.absorbed else None]


def survey(session: Session, manifest: Manifest, max_memory: int | None) -> Survey:
    """Raises `TeamFailure` if the baseline does not run on ordinary weights."""
    stored = session.stored
    with session.staged(session.read(stored.flattened)) as folder, _Baseline(session, folder) as baseline:
        side = baseline.side
        conditions = side.team.call("setup.conditions")[0]
        peak = mfu.choose_peak(manifest, conditions["device"], stored.settings.peak_tflops)
        peak = peak or mfu.Peak(session.measured_peak_tflops(side.team, manifest.compute_dtype), "measured")
        side.load(folder)
        calls = [side.call(draw) for draw in (*proven_draws(manifest.sizes), Draw(new_seed()), Draw(new_seed()))]
        aims = baseline.accepted_stresses() | dict.fromkeys(UPDATE_STRESSES if manifest.update else (), ())
        free_bytes = baseline.side.release()

    on_cpu, ranks = stored.target.device_type == "cpu", stored.machines.ranks_each(stored.target)
    peak_bytes = max(call.peak_bytes for call in calls)
    budget_bytes = max_memory or peak_bytes + max(peak_bytes // 10, _MEMORY_MARGIN_BYTES)
    cap_bytes = int(0.8 * psutil.virtual_memory().available) // ranks
    if on_cpu:
        cap_bytes = min(cap_bytes, budget_bytes + (1 << 30))  # with room for held outputs and loaded libraries
    # The free memory must hold the other side's weights, a step of each side, and the outputs that the gate keeps.
    peaks_that_fit = free_bytes / max((ranks if stored.target.ranks_share_memory else 1) * peak_bytes, 1)
    return Survey(
        conditions,
        peak,
        list(aims),
        calls[-1].seconds,
        budget_bytes,
        cap_bytes,
        take_turns=peaks_that_fit < 2.5,
        aims=aims,
        absorbed=baseline.absorbed,
        other_branches=list(baseline.other_branches.values()),
        has_spare_room=peaks_that_fit > 5,
    )


def drop_stress(session: Session, stresses: list[str], stress: str) -> None:
    stresses.remove(stress)
    _say_dropped(session, stress)


def _say_dropped(session: Session, stress: str) -> None:
    inputs = f"{stress} weights" if stress in (*SCALES, "nonfinite") else f"the inputs of the stress `{stress}`"
    session.say(f"The model does not run on {inputs}, so candidates are not checked on them")


def _draws(stress: str, aims: tuple[Aim, ...]) -> list[Draw]:
    return [Draw(new_seed(), stress, aims) for _ in range(_MOST_DRAWS if stress in LEAST_LOSS else 1)]


class _Baseline(ExitStack):
    """The baseline's side, which is started anew whenever a stress has ended it."""

    def __init__(self, session: Session, folder: Path) -> None:
        super().__init__()
        self._session, self._folder = session, folder
        self.side = self.enter_context(Side(session, Allowance()))
        self.absorbed: list[str] = []
        self.other_branches: dict[str, Draw] = {}

    def accepted_stresses(self) -> dict[str, tuple[Aim, ...]]:
        """Each stress that the model runs, with those of its aims that the model accepts together."""
        found, accepted = self.side.team.call("find_aims")[0], {}
        for stress in STRESSES:
            aims = tuple(Aim(*aim) for aim in found.get(stress, ()))
            if is_aimed(stress) and not aims:
                continue
            if self._runs(stress, aims):
                accepted[stress] = aims
            elif len(aims) > 1 and stress != "idle" and (fewer := self._accepted_aims(stress, aims)):
                accepted[stress] = fewer
            else:
                _say_dropped(self._session, stress)
        return accepted

    def _accepted_aims(self, stress: str, aims: tuple[Aim, ...]) -> tuple[Aim, ...]:
        kept: tuple[Aim, ...] = ()
        for aim in aims:
            if (*kept, aim) != aims and self._runs(stress, (*kept, aim)):
                kept += (aim,)
        return kept

    def _runs(self, stress: str, aims: tuple[Aim, ...]) -> bool:
        try:
            for draw in _draws(stress, aims):
                self.side.call(draw)
                if has_reached(stress, self.side.team.call("last_loss")):
                    return True
        except TeamFailure as failure:  # the model branches on such inputs, or asserts against them
            if failure.cause == "branch":
                self.other_branches.setdefault(str(failure), draw)
            self.close()
            self.side = self.enter_context(Side(self._session, Allowance()))
            self.side.load(self._folder)
            return False
        self.absorbed.append(stress)
        if stress in NOT_FINITE:
            self._session.say(f"The loss stayed finite on {_MOST_DRAWS} draws like this: {describe(stress, aims)}")
        return True
