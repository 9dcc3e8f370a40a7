"""Trace rank 0 alone, with no weights and no peers, and report what the real thing would be like."""

from dataclasses import asdict, dataclass
from pathlib import Path

from flatstep.errors import FlatstepError
from flatstep.files.model_names import RECORDED, locate_model
from flatstep.files.rank_files import UNVERIFIED, estimate_tokens, rank_file_name
from flatstep.files.room import size_text
from flatstep.files.stored import StoredWorkload
from flatstep.files.target import Target
from flatten.control.launcher import Say
from flatten.folding.estimate import estimate
from flatten.folding.file import print_rank_files
from flatten.ir.trace import Trace
from flatten.workers.hardware import require_hardware
from flatten.workers.pool import Pool
from flatten.workers.team import TeamFailure


@dataclass
class DryRun:
    """What a dry run reports."""

    file: Path
    file_bytes: int
    estimated_tokens: int
    ops: int
    collectives: dict[str, int]
    estimated_peak_memory_bytes: int

    def fields(self) -> dict[str, object]:
        return asdict(self) | {"file": str(self.file), "dry_run": True, "verified": False}

    def __str__(self) -> str:
        collectives = ", ".join(f"{count} {kind}" for kind, count in self.collectives.items())
        return (
            "Dry run, unverified: this file has not been compared with eager, and cannot be promoted.\n"
            f"  File                   {self.file}\n"
            f"  Size                   {self.file_bytes / 1000:.1f} kB for {self.ops} ops\n"
            f"  Estimated tokens       {self.estimated_tokens:,}\n"
            f"  Collectives a step     {collectives or 'none'}\n"
            f"  Estimated peak memory  {size_text(self.estimated_peak_memory_bytes)} a rank, with no optimizer state"
        )


def dry_run(stored: StoredWorkload, say: Say) -> DryRun:
    """Writes one file, under `dry_runs/`, and commits nothing."""
    if stored.settings.model.startswith(RECORDED):
        raise FlatstepError("A recorded workload has its weights already, so flatten it without --dry-run.")
    one_rank = Target(stored.target.hardware)
    model = locate_model(stored.settings.model, stored.root, stored.target, with_weights=False)
    require_hardware(stored.target, cards=1)  # which ops a GPU runs cannot be traced without one
    say(f"Tracing rank 0 of {stored} with fake weights")
    with Pool(one_rank, stored.settings.threads) as pool:
        trace = _trace(pool, stored, model)
    source = f"{UNVERIFIED}\n{print_rank_files([trace], stored.name, str(stored.target))[0]}".encode()
    file = stored.folder / "dry_runs" / rank_file_name(stored.name, 0)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(source)
    needs, ops = estimate(trace), sum(node.kind in ("op", "view") for node in trace.nodes)
    tokens = round(estimate_tokens(source.decode()), -2)
    return DryRun(file, len(source), tokens, ops, needs.collectives, needs.peak_bytes)


def _trace(pool: Pool, stored: StoredWorkload, model: str) -> Trace:
    job = {"target": str(stored.target), "settings": stored.settings.model_dump(), "model": model, "dry_run": True}
    failures = []
    for basis in ("weightless", "symbolic"):
        with pool.fork() as team:
            team.call("start", job="flatten.jobs.tracer:Tracer", **job)
            try:
                return Trace.model_validate(team.call("trace", basis=basis)[0])
            except TeamFailure as failure:
                failures.append(failure)
    raise FlatstepError(f"{stored} does not trace on fake weights; a real run may still flatten it.\n{failures[-1]}")
