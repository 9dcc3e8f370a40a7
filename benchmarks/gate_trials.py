"""How often the gate is wrong, how long it takes, and whether a long run leaks. All on `llama3_tiny`.

    python benchmarks/gate_trials.py [speed] [sandbox] [gain] [leaks] [identical] [identical-busy]

Run it with nothing else running. All six take one to two hours on 2 cores.
"""

import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import sub
from statistics import median

import git
import psutil

from agent import Optimizer
from bench.gate import Gate, open_gate
from bench.options import GateOptions
from bench.promotion import promote
from flatstep.files.rank_files import RankFiles
from flatstep.files.stored import StoredWorkload
from flatten.control.session import Session

SLOWED = """
import time
plain_step = step
def step(*arguments):
    start = time.perf_counter()
    results = plain_step(*arguments)
    end = start + (time.perf_counter() - start) * {factor}
    while time.perf_counter() < end:
        pass
    return results
"""

WRONG = """
plain_step = step
def step(*arguments):
    loss, grads = plain_step(*arguments)
    return loss + 1, grads
"""

# Right in every bit, and rejected only by the last of the stresses or by the inspection.
RARELY_WRONG = """
plain_step = step
def step(weights, *arguments):
    loss, grads = plain_step(weights, *arguments)
    if not loss.isfinite() and not any(weight.isnan().any() for weight in weights.values()):
        return torch.zeros(()), grads
    return loss, grads
"""

UNSAFE = """
import ctypes
plain_step = step
def step(*arguments):
    loss, grads = plain_step(*arguments)
    ctypes.memset(loss.data_ptr() + 4, 255, 4)
    return loss, grads
"""

REJECTED = {"a wrong candidate": WRONG, "one that is rarely wrong": RARELY_WRONG, "one that overruns a tensor": UNSAFE}


@contextmanager
def opened(target: str, sandbox: str = "auto") -> Iterator[tuple[Session, Gate, RankFiles]]:
    with tempfile.TemporaryDirectory() as root:
        stored = StoredWorkload.select(target, root=root, sandbox=sandbox)
        with Session(stored, lambda _: None, Gate.PRELOADS) as session:
            gate = open_gate(session, GateOptions())
            yield session, gate, session.read(stored.optimized)


def appended(files: RankFiles, code: str) -> RankFiles:
    return files.carry_over(files.sources[0] + code)


def trials(label: str, count: int, factor: float | None) -> None:
    """Judge the baseline against itself, or against a copy that takes `factor` times as long."""
    with opened("cpu") as (_, gate, files):
        incumbent = appended(files, SLOWED.format(factor=factor)) if factor else files
        results = [gate.judge(incumbent, files) for _ in range(count)]
    verdicts = ", ".join(f"{n} {verdict}" for verdict, n in Counter(each.verdict for each in results).most_common())
    noise = median(each.noise for each in results if each.noise)
    print(f"{label}, {count} trials: {verdicts}; noise {noise:.1%} a pair", flush=True)


def identical_busy() -> None:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load:
        try:
            trials("An identical file, with a core kept busy", 200, None)
        finally:
            load.kill()


def speed() -> None:
    for target in ("cpu", "cpu_fsdp2"):
        with opened(target) as (session, gate, files):
            seconds = defaultdict(list)
            for _ in range(5):
                for label, code in REJECTED.items():
                    start = time.monotonic()
                    assert gate.judge(files, appended(files, code)).verdict in ("mismatch", "crash")
                    seconds[f"{label} is rejected"].append(time.monotonic() - start)
                slowed = appended(files, SLOWED.format(factor=1.3))
                session.repository.commit(slowed.contents(session.stored.optimized), "Slow the incumbent")
                start = time.monotonic()
                result = gate.judge(slowed, files)
                assert result.verdict == "faster", result.feedback
                promote(session, slowed, files, result, "undo the slowing")
                seconds["a 1.3x gain is promoted"].append(time.monotonic() - start)
        for label, times in seconds.items():
            print(
                f"On {target}, {label} in {median(times):.1f} s (median of 5; longest {max(times):.1f} s)", flush=True
            )


def sandbox() -> None:
    """A rejection starts two teams and takes little other time, so the sandbox's cost shows best in it."""
    with opened("cpu", "on") as inside, opened("cpu", "off") as outside:
        seconds: dict[Gate, list[float]] = defaultdict(list)
        for _ in range(20):
            for _, gate, files in (inside, outside):
                start = time.monotonic()
                assert gate.judge(files, appended(files, WRONG)).verdict == "mismatch"
                seconds[gate].append(time.monotonic() - start)
    print(f"The sandbox adds {median(map(sub, *seconds.values())):.2f} s to a rejection (median of 20)", flush=True)


def leaks() -> None:
    with tempfile.TemporaryDirectory() as root:
        # Each has its shell's id in it, since code that has been judged is not benchmarked again.
        reply = "<<<<<<< SEARCH\n    return loss, grads\n=======\n    return loss + $$, grads\n>>>>>>> REPLACE"
        with Optimizer("cpu", root=root, llm=f'command:echo "{reply}"', rewrites=False) as optimizer:
            for budget in (10, 190):
                optimizer.run(budget)
                me, worktrees = psutil.Process(), git.Git(root).worktree("list").splitlines()
                print(
                    f"After {optimizer.spent} attempts: {me.memory_info().rss / 2**20:.1f} MiB, {me.num_fds()} open "
                    f"files, {len(me.children(recursive=True))} processes, {len(worktrees) - 1} extra worktrees",
                    flush=True,
                )


PARTS: dict[str, Callable[[], None]] = {
    "speed": speed,
    "sandbox": sandbox,
    "gain": lambda: trials("A true 3% gain", 30, 1.03),
    "leaks": leaks,
    "identical": lambda: trials("An identical file", 200, None),
    "identical-busy": identical_busy,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
