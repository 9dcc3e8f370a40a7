"""`flatstep compare`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from bench.compare.modes import MODES
from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload, only_target
from flatten.control import command_line as flags
from flatten.control.output import Output

WarmupFlag = Annotated[int, typer.Option(min=0, help="Untimed steps first.")]
StepsFlag = Annotated[int, typer.Option(min=1, help="Timed steps.")]


@flags.grouped(workload=flags.WORKLOAD)
def compare_command(
    *,
    target: flags.OptionalTargetFlag = None,
    workload: dict[str, Any],
    modes: Annotated[str, typer.Option(help=f"Any of {', '.join(MODES)}.")] = "eager,compile,flat,optimized",
    warmup: WarmupFlag = 3,
    steps: StepsFlag = 10,
    per_step: Annotated[bool, typer.Option("--per-step", help="Show each step.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Profile each mode, with traces in profiles/.")] = False,
    baseline: Annotated[Path | None, typer.Option(help="An earlier --json. Exit 1 if a speed-up has fallen.")] = None,
    threshold: Annotated[str, typer.Option(help="How far a speed-up may fall, as 5% or 0.05.")] = "5%",
    root: flags.RootFlag = Path(),
    as_json: flags.JsonFlag = False,
) -> None:
    """Time one workload eagerly, under torch.compile and flattened, side by side."""
    from bench.compare import results, text, timing
    from flatten.control.session import Session

    output, chosen, share = Output(as_json), results.parse_modes(modes), _share(threshold)
    stored = StoredWorkload.select(target or only_target(root), root=root, **workload)
    old = results.read_baseline(baseline, stored, chosen) if baseline else None
    with output, Session(stored, output.say, timing.PRELOADS, status=output.status) as session:
        profiles = stored.root / "profiles" / str(stored.target) if profile else None
        comparison = timing.Race(session, chosen, warmup, steps).run(profiles)
    comparison.regressions = results.regressions(old, comparison, share) if old else []
    output.say(f"\n{text.describe(comparison, per_step)}")
    output.result(comparison.model_dump())
    raise typer.Exit(1 if comparison.regressions else 0)


def _share(text: str) -> float:
    """A bare number from 1 up can only mean percent."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)
    if not found or float(found[1]) >= 100:
        raise FlatstepError(f"Bad --threshold {text}: give a share such as 5% or 0.05.")
    return float(found[1]) / (100 if found[2] or float(found[1]) >= 1 else 1)
