"""What the prompt says of the workload, the machine and the gate. All of it can be had from a run's folder."""

import subprocess
from pathlib import Path
from typing import Any

from agent.log.events import Surveyed
from agent.rewrites import rewrites_for
from bench.decision import PromotionRule
from bench.gate import Gate
from bench.result import mebibytes
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import kit_name, rank_file_name
from flatstep.files.stored import StoredWorkload
from flatten.kit import cuda_library, library


def survey_machine(gate: Gate) -> Surveyed:
    peak_tflops, budget_bytes = gate.survey.peak.tflops, gate.survey.memory_budget_bytes
    return Surveyed(peak_tflops=peak_tflops, memory_budget_bytes=budget_bytes, caches=_caches(), compiler=_compiler())


def facts_of(
    stored: StoredWorkload, manifest: Manifest, conditions: dict[str, Any], rule: PromotionRule, machine: Surveyed
) -> dict[str, Any]:
    """The templates' variables that never change within a run."""
    return {
        "stored": stored,
        "manifest": manifest,
        "conditions": conditions,
        "caches": machine.caches,
        "peak_tflops": machine.peak_tflops,
        "memory_budget": mebibytes(machine.memory_budget_bytes),
        "rule": rule,
        "compiler": machine.compiler,
        "compiler_flags": library.FLAGS,
        "cuda_flags": cuda_library.CUDA_FLAGS,
        "rewrites": rewrites_for(stored.target, bool(manifest.update), is_recorded=bool(manifest.halves)),
        "kit_name": kit_name(stored.name),
        "file_name": rank_file_name(stored.name, 0),
    }


def _compiler() -> str | None:
    if not (command := library.find_compiler()):
        return None
    return subprocess.run([*command, "--version"], capture_output=True, text=True).stdout.split("\n")[0]


def _caches() -> list[str]:
    sizes = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    of_data = (size for size in sizes if size.with_name("type").read_text().strip() != "Instruction")
    return [f"L{size.with_name('level').read_text().strip()} {size.read_text().strip()}" for size in of_data]
