"""Time one shape in both recipes, in pairs."""

import random
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from pydantic import BaseModel

from bench import decision
from bench.compare.results import CONFIDENCE
from bench.side import SIDE_MODULE, Allowance, Draw, Side
from bench.tables import cell, table
from flatstep.files.stored import StoredWorkload
from flatten.control.launcher import Launcher, Say, new_seed
from flatten.workers.pool import Pool
from flatten.workers.team import TeamFailure

PRELOADS = (SIDE_MODULE,)
RECIPE = "fp8_rowwise"

_ALLOWANCE = Allowance(call_s=3600, setup_s=3600)


class RecipeRow(BaseModel):
    """Both recipes' times and errors on one shape."""

    shape: tuple[int, ...]
    bf16_us: float | None = None
    recipe_us: float | None = None
    speedup: float | None = None
    """Of the recipe over bf16: the median of the pairs. Below 1 it is a slowdown."""
    interval: tuple[float, float] | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    error: str | None = None
    """Why the shape did not run."""


def measure(stored: StoredWorkload, pool: Pool, say: Say, warmup: int, steps: int) -> RecipeRow:
    row, sides = RecipeRow(shape=stored.settings.shape or ()), []
    try:
        with ExitStack() as stack:
            for recipe in ("bf16", RECIPE):
                variant = replace(stored, settings=stored.settings.model_copy(update={"recipe": recipe}))
                launcher = stack.enter_context(Launcher(variant, say, pool=pool))
                sides.append(stack.enter_context(Side(launcher, _ALLOWANCE)))
            pairs = []
            for _ in range(warmup + steps):
                draw = Draw(new_seed())
                seconds = {side: side.call(draw).seconds for side in random.sample(sides, 2)}
                pairs.append(decision.Pair(*(seconds[side] for side in sides)))
            for side in sides:
                side.close()
            with launcher.start_rank("bench.worker.recipe_error:RecipeError") as team:
                row = row.model_copy(update=team.call("errors", seed=0)[0])
    except TeamFailure as failure:
        return row.model_copy(update={"error": str(failure)})
    row.bf16_us, row.recipe_us = (median(times) * 1e6 for times in zip(*pairs[warmup:], strict=True))
    gain = decision.speedup(pairs[warmup:], CONFIDENCE)
    row.speedup, row.interval = gain.value, (gain.low, gain.high) if gain.low else None
    return row


def describe(rows: list[RecipeRow]) -> str:
    def cells(row: RecipeRow) -> list[str]:
        gain = "did not run" if row.speedup is None else f"{row.speedup:.3g}x"
        gain += " ({:.3g} to {:.3g})".format(*row.interval) if row.interval else ""
        gain += f", {1 / row.speedup:.3g} times slower" if row.speedup and row.speedup < 1 else ""
        times = (cell(each, ",.0f") for each in (row.bf16_us, row.recipe_us))
        return [*map(str, row.shape), *times, gain, cell(row.output_error, ".2%"), cell(row.gradient_error, ".2%")]

    headings = [*"MKNG", "bf16 us", f"{RECIPE} us", f"Speed-up ({CONFIDENCE:.0%})", "Output error", "Gradient error"]
    failures = [f"{'x'.join(map(str, row.shape))} did not run: {row.error}" for row in rows if row.error]
    return "\n".join([table(headings, map(cells, rows), text_columns=0), *failures])
