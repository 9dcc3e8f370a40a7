"""What the gate learns from the baseline alone, before any candidate: the device, the memory and the stresses."""

from dataclasses import dataclass
from typing import Any

import psutil

from bench import mfu
from bench.side import Allowance, Draw, Side
from flatten.config.stresses import STRESSES
from flatten.control.launcher import new_seed
from flatten.control.session import Session
from flatten.store.manifest import Manifest
from flatten.workers.team import TeamFailure

_MEMORY_MARGIN_BYTES = 256 << 20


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


def survey(session: Session, manifest: Manifest, max_memory: int | None) -> Survey:
    """Raises `TeamFailure` if the baseline does not run on ordinary weights."""
    stored, stresses = session.stored, list(STRESSES)
    while True:
        with session.staged(session.read(stored.flattened)) as folder, Side(session, Allowance()) as side:
            conditions = side.team.call("setup.conditions")[0]
            peak = mfu.choose_peak(manifest, conditions["device"], stored.settings.peak_tflops)
            peak = peak or mfu.Peak(session.measured_peak_tflops(side.team, manifest.compute_dtype), "measured")
            side.load(folder)
            calls = [side.call(Draw(new_seed())) for _ in range(2)]
            failed = next((stress for stress in stresses if not _survives(side, stress)), None)
            if failed is None:
                free_bytes = side.release()
                break
        drop_stress(session, stresses, failed)

    on_cpu, ranks = stored.target.device_type == "cpu", stored.machines.ranks_each(stored.target)
    peak_bytes = max(call.peak_bytes for call in calls)
    budget_bytes = max_memory or peak_bytes + max(peak_bytes // 10, _MEMORY_MARGIN_BYTES)
    cap_bytes = int(0.8 * psutil.virtual_memory().available) // ranks
    if on_cpu:
        cap_bytes = min(cap_bytes, budget_bytes + (1 << 30))  # with room for held outputs and loaded libraries
    # The free memory must hold the other side's weights, a step of each side, and the outputs that the gate keeps.
    take_turns = 2.5 * (ranks if stored.target.ranks_share_memory else 1) * peak_bytes > free_bytes
    return Survey(conditions, peak, stresses, calls[-1].seconds, budget_bytes, cap_bytes, take_turns)


def drop_stress(session: Session, stresses: list[str], stress: str) -> None:
    stresses.remove(stress)
    session.say(f"The model does not run on {stress} weights, so candidates are not checked on them")


def _survives(side: Side, stress: str) -> bool:
    try:
        side.call(Draw(new_seed(), stress))
    except TeamFailure:  # the model branches on such weights, or asserts against them
        return False
    return True
