"""Measurements in words, for the terminal."""

from bench.decision import is_unproven_gain
from bench.gate import Gate
from bench.mfu import mfu_text
from bench.result import Result, mebibytes


def describe_gate(gate: Gate) -> str:
    opening = gate.opening
    turns = "; the sides take turns, since they do not fit together" if gate.survey.take_turns else ""
    speed = f"{opening.step_time_ms:.2f} ms a step, MFU {mfu_text(opening.mfu)}"
    budget = f"{mebibytes(gate.survey.memory_budget_bytes)} a rank{turns}"
    if opening.speedup is None:
        return f"The incumbent is the baseline, and byte-equal to eager: {speed}\nMemory budget {budget}"
    doubt = " (a gain that is not proven)" if is_unproven_gain(opening.speedup, opening.interval) else ""
    return (
        f"The incumbent is byte-equal to eager and {opening.speedup:.2f}x its speed{doubt}: {speed}\n"
        f"Noise {opening.noise:.1%} a pair; memory budget {budget}"
    )


def describe_against(reference: str, candidate: str, result: Result, gate: Gate) -> str:
    assert result.peak_memory_bytes is not None and result.reference_peak_memory_bytes is not None
    peak = "" if result.mfu is None else " of {:.4g} TFLOPS ({})".format(*gate.survey.peak)
    doubt = "  This gain is not proven: noise alone could account for it. A quieter machine may settle it."
    return "\n".join(
        [
            f"  {reference:<10} {result.reference_step_time_ms:10.2f} ms   "
            f"peak memory {mebibytes(result.reference_peak_memory_bytes)}",
            f"  {candidate:<10} {result.step_time_ms:10.2f} ms   peak memory {mebibytes(result.peak_memory_bytes)}   "
            f"MFU {mfu_text(result.mfu)}{peak}",
            f"  {result.feedback}",
            *([doubt] if is_unproven_gain(result.speedup, result.interval) else []),
        ]
    )
