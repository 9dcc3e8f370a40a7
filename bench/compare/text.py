"""A comparison in words."""

from statistics import fmean, stdev

from bench.compare.results import CONFIDENCE, Comparison, Figures, ModeResult
from bench.promotion import one_line
from bench.tables import cell, table

# The field, its format and its unit.
_COLUMNS = {
    "Step ms": ("step_time_ms", ",.2f", 1),
    "Tokens/s": ("tokens_per_second", ",.0f", 1),
    "TFLOPS": ("tflops", ".4g", 1),
    "MFU %": ("mfu", ".1f", 1),
    "Peak MiB": ("peak_memory_bytes", ",.0f", 2**20),
}


def describe(comparison: Comparison, per_step: bool) -> str:
    modes, parts = comparison.modes, []
    parts += [f"{mode}\n{_steps(result)}" for mode, result in modes.items() if per_step and result.steps]
    for mode, result in modes.items():
        if result.profile:
            parts.append(f"Profile of {mode}, on rank 0\n{result.profile}\nChrome traces: {', '.join(result.traces)}")
    title = f"{comparison.name} on {comparison.target} ({comparison.device})"
    title += f", {comparison.tokens_per_step:,} tokens a step" if comparison.tokens_per_step else ""
    title += (
        f". MFU is of {comparison.peak_tflops:.4g} TFLOPS ({comparison.peak_source})" if comparison.peak_tflops else ""
    )
    headings = ["Mode", *_COLUMNS, "Warm-up s", f"Speed-up ({CONFIDENCE:.0%})", "Eager's bits"]
    lines = [title, table(headings, [_row(mode, result) for mode, result in modes.items()])]
    for mode, result in modes.items():
        if result.error:
            lines.append(f"{mode} did not run: {result.error}")
        if result.graph_breaks is not None:
            reasons = "".join(f"\n  {count} x {one_line(reason)}" for reason, count in result.graph_breaks.items())
            lines.append(f"Graph breaks in {mode}: {sum(result.graph_breaks.values())}{reasons}")
    if comparison.took_turns:
        lines.append("The modes took turns, since they do not fit the device together.")
    lines += [f"Regression: {each}" for each in comparison.regressions]
    return "\n\n".join([*parts, "\n".join(lines)])


def _cells(figures: Figures) -> list[str]:
    return [cell(getattr(figures, name), form, unit) for name, form, unit in _COLUMNS.values()]


def _row(mode: str, result: ModeResult) -> list[str]:
    if result.error:
        return [mode, *_cells(result), "-", "did not run", "-"]
    interval = " ({:.2f} to {:.2f})".format(*result.interval) if result.interval and mode != "eager" else ""
    bits = f"{result.equal_outputs} of {result.outputs}"
    if result.equal_outputs == result.outputs and not result.bitwise:
        bits += ", other state differs"
    return [mode, *_cells(result), cell(result.warmup_s, ".1f"), f"{result.speedup:.2f}x{interval}", bits]


def _steps(result: ModeResult) -> str:
    def overall(name: str, form: str, unit: float) -> str:
        values = [getattr(step, name) for step in result.steps]
        if None in values:
            return "-"
        numbers = (fmean(values), stdev(values) if len(values) > 1 else 0, min(values), max(values))
        return "{} ± {} [{}, {}]".format(*(cell(number, form, unit) for number in numbers))

    rows = [[str(number), *_cells(step)] for number, step in enumerate(result.steps, 1)]
    return table(["Step", *_COLUMNS], [*rows, ["Overall", *(overall(*column) for column in _COLUMNS.values())]])
