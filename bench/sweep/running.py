"""Go through a sweep's points, and say what came of them."""

from pathlib import Path
from typing import Any

import filelock

from bench.promotion import one_line
from bench.sweep.measuring import Measurer
from bench.sweep.results import Method, Point, Results, best, label, spelt
from bench.tables import cell, table
from flatstep.errors import FlatstepError
from flatstep.files.stored import StoredWorkload
from flatten.control.output import Output
from flatten.control.progress import counted


def run_sweep(
    workloads: list[StoredWorkload],
    keys: list[str],
    method: Method,
    folder: Path,
    timeout_s: float,
    restart: bool,
    retry_errors: bool,
    output: Output,
) -> dict[str, Any]:
    """Returns what `--json` prints."""
    folder.mkdir(parents=True, exist_ok=True)
    results = Results(folder)
    try:
        with filelock.FileLock(folder / ".lock", timeout=0), Measurer(method, timeout_s, output.say) as measurer:
            if restart:
                results.set_aside()
            results.read()
            points = _measure(workloads, keys, method, results, measurer, output, retry_errors)
    except filelock.Timeout:
        raise FlatstepError(f"Another sweep is writing to {folder}.") from None

    from bench.sweep.plot import plot  # matplotlib takes a second to import

    title, winner = (
        f"{workloads[0].name if 'model' not in keys else 'Models'} on {method.target}, {method.mode}",
        best(points),
    )
    results.write_table(points, keys)
    plot(points, keys, title, results.plot)
    output.say(f"\n{title}\n{_table(points, keys)}")
    output.say(f"Best that fits: {label(winner, keys)}, {_outcome(winner)}" if winner else "No point ran.")
    output.say(f"Wrote {results.lines}, {results.table.name} and {results.plot.name}")
    files = {"jsonl": str(results.lines), "csv": str(results.table), "plot": str(results.plot)}
    return {"points": [point.model_dump() for point in points], "best": winner and winner.model_dump(), "files": files}


def _measure(
    workloads: list[StoredWorkload],
    keys: list[str],
    method: Method,
    results: Results,
    measurer: Measurer,
    output: Output,
    retry_errors: bool,
) -> list[Point]:
    points = [results.find(each.settings.model_dump(mode="json"), method) for each in workloads]
    points = [None if retry_errors and point and point.status == "error" else point for point in points]
    if done := sum(map(bool, points)):
        output.say(f"Resuming: {done} of {len(points)} points are in {results.lines}. --restart measures all again")
    for number in counted(output.status, "Sweeping", [number for number, point in enumerate(points) if not point]):
        point = points[number] = measurer.measure(workloads[number])
        results.append(point)
        results.write_table(list(filter(None, points)), keys)
        output.say(f"{number + 1}/{len(points)}  {label(point, keys)}: {_outcome(point)}")
    return list(filter(None, points))


def _outcome(point: Point) -> str:
    if point.status != "ok":
        return f"{point.status}. {one_line(point.reason or '')}"
    return f"{point.throughput:,.0f} {point.unit}/s in {cell(point.peak_memory_bytes, ',.0f', 2**20)} MiB"


def _table(points: list[Point], keys: list[str]) -> str:
    def row(point: Point) -> list[str]:
        times = (point.forward_ms, point.backward_ms, point.optimizer_ms, point.step_time_ms)
        figures = [cell(point.throughput, ",.0f"), cell(point.mfu, ".1f"), cell(point.peak_memory_bytes, ",.0f", 2**20)]
        return [
            *(spelt(point.settings[key]) for key in keys),
            point.status,
            *(cell(t, ",.2f") for t in times),
            *figures,
        ]

    unit = next((point.unit for point in points if point.unit), "tokens").capitalize()
    headings = [
        *keys,
        "Status",
        "Forward ms",
        "Backward ms",
        "Optimizer ms",
        "Step ms",
        f"{unit}/s",
        "MFU %",
        "Peak MiB",
    ]
    failures = [f"{label(point, keys)}: {_outcome(point)}" for point in points if point.status != "ok"]
    return "\n".join([table(headings, map(row, points), len(keys) + 1), *failures])
