"""`flatstep sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from bench.compare.command import StepsFlag, WarmupFlag
from bench.options import GateOptions
from bench.sweep.grid import MOST_POINTS, read_grid, workloads
from bench.sweep.results import Method, folder_name
from flatstep.errors import FlatstepError, did_you_mean
from flatten.control import command_line as flags
from flatten.control.output import Output

_MODES = ("eager", "eager-default", "compile", "compile-outer")


@flags.grouped(workload=flags.WORKLOAD)
def sweep_command(
    target: flags.TargetFlag,
    workload: dict[str, Any],
    grid: Annotated[list[str] | None, typer.Option(help="key=a,b,c or a TOML file. May be repeated.")] = None,
    mode: Annotated[str, typer.Option(help=f"One of {', '.join(_MODES)}.")] = "eager",
    warmup: WarmupFlag = 3,
    steps: StepsFlag = 10,
    max_memory: Annotated[
        str | None, typer.Option(help="One rank's limit, such as 2GiB. Default: what is free.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for one step.")] = 1800,
    max_points: Annotated[int, typer.Option(min=1, help="A larger grid is refused.")] = MOST_POINTS,
    out: Annotated[Path | None, typer.Option(help="The folder of the results. Default: one in sweeps/.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Set earlier results aside, and measure anew.")] = False,
    retry_errors: Annotated[bool, typer.Option("--retry-errors", help="Measure points that crashed again.")] = False,
    root: flags.RootFlag = Path(),
    as_json: flags.JsonFlag = False,
) -> None:
    """Time a whole training step at each point of a grid of settings. The same command resumes."""
    from bench.sweep.running import run_sweep
    from flatten.workers.hardware import require_hardware

    if (mode := mode.lower().replace("_", "-")) not in _MODES:
        raise FlatstepError(f"Unknown mode {mode!r}.{did_you_mean(mode, _MODES)} A sweep takes {', '.join(_MODES)}.")
    cap_bytes = GateOptions().updated(max_memory=max_memory, timeout=timeout).max_memory
    axes = read_grid(grid or [], max_points)
    points = workloads(axes, target, root, workload)
    first = points[0]
    require_hardware(first.target, first.machines.ranks_each(first.target))
    if first.machines.nnodes > 1 and "threads" in axes:
        raise FlatstepError("Other threads take another launch of torchrun, so with --nnodes they need a sweep each.")
    method = Method(target=str(first.target), mode=mode, warmup=warmup, steps=steps, max_memory=cap_bytes)
    name = folder_name(first.name, method, [point.settings.model_dump() for point in points])
    with Output(as_json) as output:
        folder = out or first.root / "sweeps" / name
        summary = run_sweep(points, list(axes), method, folder, timeout, restart, retry_errors, output)
    output.result(summary)
    raise typer.Exit(0 if summary["best"] else 1)
