"""Fine-tune pretrained models through `attach`, from nothing to a result, beside eager and torch.compile.

Run it with nothing else running. Each row records a script's first steps, runs `flatstep loop --llm none` with empty
caches, and then lets the three take turns on the same batches. A row fails if its weights differ from eager's by a
bit, or if a call was not flat. The table goes to stdout, and all else to stderr.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from unittest import mock

from contenders import Contender, Step, Training, Way
from racing import empty_caches, ratio_of_times, table_head, table_row

from agent.log.events import Judged, Proposed
from agent.log.run_log import RunLog
from flatstep.errors import FlatstepError

_ROWS = ("minilm", "distilgpt2", "smollm2", "smollm2_lora", "t5", "resnet", "dinov2", "trl_sft", "embeddings")
_BATCHES = 8
"""So many are recorded. The contenders warm up on them, and the timed steps go through them again."""
_HEADINGS = "Workload | Eager, ms | torch.compile, ms | flatstep, ms | Over eager | Over compile | Guard | "
_HEADINGS += "Time to result, s | In eager steps | torch.compile's cold start, s | Promoting verdicts, s"
_PAUSE_S = 0.02  # after a step, its threads spin for a moment on the cores that the next contender needs


@dataclass
class Figures:
    """All that was measured for one row."""

    loop_s: float
    verdicts_s: list[float]
    """Of each attempt that was promoted."""
    warm_up: int
    steps: dict[Way, list[Step]]
    """The warm-up comes first. torch.compile is missing if it was left out or has failed."""

    def timed(self, way: Way) -> list[float]:
        return [step.seconds for step in self.steps[way][self.warm_up :]]

    def compiling_s(self, way: Way) -> float:
        """What the steps in which torch.compile made a graph took beyond its median step. So recompiling counts."""
        usual_s = median(self.timed(way))
        return sum(step.seconds - usual_s for step in self.steps[way][: self.warm_up] if step.has_compiled)

    def warm_up_s(self, way: Way) -> float:
        """Without torch.compile's cold start, as flatstep's is without the loop."""
        return sum(step.seconds for step in self.steps[way][: self.warm_up]) - self.compiling_s(way)

    def cells(self, with_sums: bool) -> list[str]:
        ways: tuple[Way, ...] = ("eager", "compile", "flatstep")
        cells = [f"{median(self.timed(way)) * 1e3:.0f}" if way in self.steps else "-" for way in ways]
        for peer in ways[:2]:
            cells.append(ratio_of_times(self.timed(peer), self.timed("flatstep")) if peer in self.steps else "-")
        guard_s = median(step.guard_seconds for step in self.steps["flatstep"][self.warm_up :])
        cells.append(f"{guard_s / median(self.timed('flatstep')):.1%}")
        cells += [f"{self.loop_s:.0f}", f"{self.loop_s / median(self.timed('eager')):.0f}"]
        cells.append(f"{self.compiling_s('compile'):.0f}" if "compile" in self.steps else "-")
        cells.append(" + ".join(f"{seconds:.0f}" for seconds in self.verdicts_s) or "-")
        if with_sums:
            cells.append(" / ".join(f"{self.warm_up_s(way):.1f}" if way in self.steps else "-" for way in ways))
        return cells


def say(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}", file=sys.stderr, flush=True)


def record(workload: str, threads: int, root: Path) -> None:
    with Contender(workload, "flatstep", threads, root) as script:
        for number in range(_BATCHES):
            script.call(Training.step, number)
        say(script.call(Training.forecast))


def run_loop(root: Path) -> float:
    """The seconds from the command's start to its closing line. `loop.txt` gets each line with its time."""
    command = [sys.executable, "-u", "-m", "flatstep", "loop", "--llm", "none"]
    start, seconds, output = time.monotonic(), 0.0, root / "loop.txt"
    with (
        output.open("w", buffering=1) as file,
        subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as loop,
    ):
        for line in loop.stdout or ():
            seconds = time.monotonic() - start
            file.write(f"{seconds:7.1f}  {line}")
    if loop.returncode:
        raise FlatstepError(f"flatstep loop has failed:\n{output.read_text()[-3000:]}")
    return seconds


def promoting_verdicts_s(log: RunLog) -> list[float]:
    """The seconds from each promoted proposal to its verdict, which include compiling it."""
    proposed, judged = ({x.attempt: x.time for x in log.events if isinstance(x, kind)} for kind in (Proposed, Judged))
    return [(judged[each.number] - proposed[each.number]).total_seconds() for each in log.attempts if each.promoted]


def race(contenders: dict[Way, Contender], batch_numbers: list[int]) -> dict[Way, list[Step]]:
    """They take turns on each batch, and each goes first equally often. If torch.compile fails, the others go on."""
    for contender in contenders.values():
        contender.started.result()
    steps: dict[Way, list[Step]] = {way: [] for way in contenders}
    for turn, number in enumerate(batch_numbers):
        ways = list(steps)
        for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
            time.sleep(_PAUSE_S)
            try:
                steps[way].append(contenders[way].call(Training.step, number))
            except Exception as error:
                if way != "compile":
                    raise
                say(f"torch.compile has failed: {error}")
                del steps[way]
    return steps


def require_flat_and_equal(eager: Contender, ours: Contender, steps: int) -> None:
    calls, updates = ours.call(Training.counts)
    if calls.eager or calls.flat < steps:
        raise FlatstepError(f"Not all {steps} calls were flat: {calls}")
    if updates.flat != steps - 1:  # the first step is torch's own, since it makes the optimizer's state
        raise FlatstepError(f"Not all of the optimizer's steps after its first were flat: {updates}")
    if eager.call(Training.checksum) != ours.call(Training.checksum):
        raise FlatstepError("The weights differ from eager's.")


def measure(name: str, root: Path, flags: argparse.Namespace) -> Figures:
    workload, warm_up = f"real_workloads:{name}" if name in _ROWS else name, flags.first or _BATCHES
    subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)  # or the loop would commit to a repository above
    empty_caches(root / "caches")
    say(f"{name}: recording, in {root}")
    record(workload, flags.threads, root)
    say(f"{name}: running the loop")
    loop_s = run_loop(root)
    verdicts_s = promoting_verdicts_s(RunLog.open(max(root.glob("runs/*/"))))
    say(f"{name}: racing, after {loop_s:.0f} s of the loop")
    ways: list[Way] = ["eager", "flatstep"] if flags.no_compile else ["eager", "compile", "flatstep"]
    with ExitStack() as stack:
        # torch.compile keeps its precompiled headers there, wherever its cache is.
        stack.enter_context(mock.patch.dict(os.environ, TMPDIR=stack.enter_context(tempfile.TemporaryDirectory())))
        contenders = {way: stack.enter_context(Contender(workload, way, flags.threads, root)) for way in ways}
        batch_numbers = [*range(warm_up), *(turn % _BATCHES for turn in range(flags.steps))]
        figures = Figures(loop_s, verdicts_s, warm_up, race(contenders, batch_numbers))
        (root / "figures.json").write_text(json.dumps(asdict(figures)))
        require_flat_and_equal(contenders["eager"], contenders["flatstep"], len(batch_numbers))
    return figures


def row(name: str, flags: argparse.Namespace) -> str:
    with ExitStack() as stack:
        if flags.keep:
            flags.keep.mkdir(parents=True, exist_ok=True)
            root = tempfile.mkdtemp(prefix=f"{name.rpartition(':')[2]}-", dir=flags.keep.resolve())
        else:
            root = stack.enter_context(tempfile.TemporaryDirectory())
        figures = measure(name, Path(root), flags)
    label = f"`{name}`" + (f", {flags.threads} threads" if flags.threads > 1 else "")
    return table_row([label, *figures.cells(with_sums=bool(flags.first))])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(_ROWS)}, or MODULE:FUNCTION for one of your own")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=12, help="the timed steps of each contender (default: 12)")
    parser.add_argument("--first", type=int, metavar="N", help="also sum the first N steps, each on a new batch")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep each row's files and the loop's output there")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    flags = parser.parse_intermixed_args()
    if unknown := [name for name in flags.rows if name not in _ROWS and ":" not in name]:
        parser.error(f"there is no row {unknown[0]}; the rows are {', '.join(_ROWS)}")
    if flags.threads < 1 or flags.steps < 6 or (flags.first is not None and flags.first < _BATCHES):
        parser.error(f"it takes at least 1 thread, 6 steps for an interval, and {_BATCHES} first steps")
    return flags


def main() -> None:
    flags, failed = parse(), []
    sums = f" | First {flags.first} steps, s: eager / torch.compile / flatstep" if flags.first else ""
    print(table_head(_HEADINGS + sums), flush=True)
    for name in flags.rows or _ROWS:
        try:
            print(row(name, flags), flush=True)
        except Exception as error:  # the other rows are still worth their time
            say(f"{name} has failed. {error if isinstance(error, FlatstepError) else traceback.format_exc()}")
            failed.append(name)
    if failed:
        sys.exit(f"These rows have failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
