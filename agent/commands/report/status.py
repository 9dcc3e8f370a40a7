"""Where each workload stands, from its files and its runs. Nothing is measured."""

from pathlib import Path

from pydantic import BaseModel

from agent.attempts.file_mfu import logged_result
from agent.attempts.history import runs_of
from agent.log.events import Measured
from bench.promotion import read_header
from bench.tables import cell, table
from flatstep.errors import FlatstepError
from flatstep.files.rank_files import RankFiles, rank_file_name
from flatstep.files.stored import StoredWorkload, settings_files


class Standing(BaseModel):
    """One workload's row in `flatstep status`."""

    target: str
    name: str
    state: str
    speedup: float | None = None
    """Over eager, as the latest run measured the optimized files at its end."""
    promotions: int = 0
    baseline_mfu: float | None = None
    best_mfu: float | None = None
    """Of the optimized files, when they were promoted."""


def standings(root: Path) -> list[Standing]:
    found = []
    for folder in sorted(root.glob("targets/*/")):
        for name in settings_files(folder):
            try:
                found.append(_standing(StoredWorkload.select(folder.name, root=root, name=name)))
            except FlatstepError as problem:
                found.append(Standing(target=folder.name, name=name, state=str(problem)))
    return found


def _standing(stored: StoredWorkload) -> Standing:
    row = Standing(target=str(stored.target), name=stored.name, state="not flattened")
    if not (stored.optimized / rank_file_name(stored.name, 0)).exists():
        return row
    flat, best = (
        RankFiles.read(each, stored.name, stored.target.world_size) for each in (stored.flattened, stored.optimized)
    )
    row.speedup = _closing_speedup(stored, best)
    if measured := logged_result(stored, flat):
        row.baseline_mfu = measured.mfu and round(measured.mfu, 2)  # as a header has it
    if promotions := read_header(best.header):
        row.state, row.promotions, row.best_mfu = "optimized", len(promotions), promotions[0].mfu
        if not measured and (first := promotions[-1]).mfu:  # the runs are gone, but this was timed beside the baseline
            row.baseline_mfu = round(first.mfu / first.speedup, 2)
        return row
    row.state = "baseline" if best.digest == flat.digest else "edited"
    row.best_mfu = row.baseline_mfu if row.state == "baseline" else None
    return row


def _closing_speedup(stored: StoredWorkload, files: RankFiles) -> float | None:
    for log in runs_of(stored, None):
        digests = [log.started.digest, *(each.digest for each in log.attempts if each.promoted)]
        if digests[-1] == files.digest and isinstance(last := log.events[-1], Measured):
            return last.result.speedup
    return None


def describe(rows: list[Standing]) -> str:
    cells = (
        [
            r.target,
            r.name,
            r.state,
            cell(r.speedup, ".2f"),
            str(r.promotions),
            cell(r.baseline_mfu, ".2f"),
            cell(r.best_mfu, ".2f"),
        ]
        for r in rows
    )
    return table(
        ["Target", "Workload", "State", "Over eager", "Promotions", "Baseline MFU %", "Best MFU %"],
        cells,
        text_columns=3,
    )
