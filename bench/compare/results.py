"""What a comparison finds, as `--json` prints it, and how two of them are held against each other."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from bench.compare.modes import MODES
from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.settings import Settings
from flatstep.files.stored import StoredWorkload

FORMAT = 1
CONFIDENCE = 0.95


class Figures(BaseModel):
    """Of one step, or the medians of all with the highest peak."""

    step_time_ms: float | None = None
    tokens_per_second: float | None = None
    tflops: float | None = None
    """Of one device."""
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    """On the worst rank."""


class ModeResult(Figures):
    """How one mode did in a comparison."""

    error: str | None = None
    """Why the mode did not run. All else is then None."""
    warmup_s: float | None = None
    """Loading, compiling and the warm-up steps."""
    speedup: float | None = None
    """Over eager: the median of the rounds."""
    interval: tuple[float, float] | None = None
    bitwise: bool | None = None
    equal_outputs: int | None = None
    """How many of the loss and the gradients kept eager's bits, on every rank and in every step."""
    outputs: int | None = None
    graph_breaks: dict[str, int] | None = None
    steps: list[Figures] = []
    floor_share: float | None = None
    profile: str | None = None
    traces: list[str] = []


class Comparison(BaseModel):
    """All that `compare --json` prints."""

    format: int = FORMAT
    target: str | None = None
    name: str | None = None
    settings: Settings | None = None
    device: str | None = None
    peak_tflops: float | None = None
    peak_source: str | None = None
    tokens_per_step: int | None = None
    took_turns: bool = False
    modes: dict[str, ModeResult]
    regressions: list[str] = []


def parse_modes(text: str) -> list[str]:
    names = list(dict.fromkeys(text.lower().replace("_", "-").replace(",", " ").split()))
    for mode in names or [""]:
        if mode not in MODES:
            raise FlatstepError(f"Unknown mode {mode!r}.{did_you_mean(mode, MODES)} The modes are {', '.join(MODES)}.")
    return names


def read_baseline(path: Path, stored: StoredWorkload, modes: list[str]) -> Comparison:
    try:
        old = Comparison.model_validate(json.loads(path.read_bytes()))
    except (ValueError, ValidationError):
        raise FlatstepError(f"{path} is not what compare --json prints.") from None
    if old.format != FORMAT:
        raise FlatstepError(f"{path} has format {old.format}; this flatstep reads {FORMAT}.")
    changes = old.settings.differences(stored.settings) if old.settings else []
    if old.target not in (None, str(stored.target)):
        changes.append(f"target: {old.target} -> {stored.target}")
    if changes:
        raise FlatstepError(f"{path} is of another workload ({'; '.join(changes)}).")
    if not any(mode != "eager" and mode in old.modes and old.modes[mode].speedup for mode in modes):
        raise FlatstepError(f"{path} has no speed-up for any of the modes {', '.join(modes)}.")
    return old


def regressions(old: Comparison, new: Comparison, threshold: float) -> list[str]:
    """Speed-ups are compared, and not times, so that a slower machine is no regression."""
    found = []
    for mode, now in new.modes.items():
        was = old.modes[mode].speedup if mode in old.modes else None
        if was and not now.speedup:
            found.append(f"{mode} was {was:.3f}x eager, and now has no figure.")
        elif was and now.speedup and now.speedup < was * (1 - threshold):
            found.append(f"{mode} fell by {1 - now.speedup / was:.1%}, from {was:.3f}x to {now.speedup:.3f}x eager.")
    return found
