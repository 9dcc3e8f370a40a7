"""How long the gate takes on pretrained models, in eager steps, and how soon a second command is ready.

It works on the folders that `make bench ROWS="--keep FOLDER"` leaves in FOLDER, and changes nothing in their targets.
Run it with nothing else running. The kernels are built by then, so no figure includes compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from gate_trials import appended
from racing import table_head, table_row

from bench.gate import Gate, open_gate
from bench.options import GateOptions
from flatstep.files.rank_files import RankFiles
from flatstep.files.stored import StoredWorkload
from flatten.control.session import Session

_HEADINGS = "Workload | Rejecting a wrong candidate | Promoting a gain of 10% | A trial | A second command, s"

_SLOWED = """
import time
def slowed(function):
    def wait_after(*arguments):
        start = time.perf_counter()
        results = function(*arguments)
        end = start + (time.perf_counter() - start) * 1.1
        while time.perf_counter() < end:
            pass
        return results
    return wait_after
forward, backward, update = map(slowed, (forward, backward, update))
"""

_WRONG = """
plain_backward = backward
def backward(*arguments):
    grads = plain_backward(*arguments)
    next(iter(grads.values())).add_(1)
    return grads
"""


def second_command_s(root: Path) -> float:
    start = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "flatstep", "loop", "--show-prompt"], cwd=root, check=True, capture_output=True
    )
    return time.monotonic() - start


def row(root: Path) -> str:
    figures = json.loads((root / "figures.json").read_text())
    eager_s = median(seconds for seconds, *_ in figures["steps"]["eager"][figures["warm_up"] :])

    def since(start: float) -> str:
        seconds = time.monotonic() - start
        return f"{seconds / eager_s:.0f} steps, {seconds:.0f} s"

    def judged(incumbent: RankFiles, candidate: RankFiles, expected: str) -> str:
        start = time.monotonic()
        verdict = gate.judge(incumbent, candidate).verdict
        return since(start) + ("" if verdict == expected else f", but `{verdict}`")

    os.environ["XDG_CACHE_HOME"] = str(root / "caches" / "xdg_cache_home")
    ready_s = second_command_s(root)
    stored = StoredWorkload.select("cpu", root=root)
    with Session(stored, lambda _: None, Gate.PRELOADS) as session:
        gate, files = open_gate(session, GateOptions()), session.read(stored.optimized)
        cells = [judged(files, appended(files, _WRONG), "mismatch"), judged(appended(files, _SLOWED), files, "faster")]
        gate.try_out(files, files)  # which makes the stand-ins, and builds the kernels for them
        start = time.monotonic()
        assert gate.try_out(files, files).verdict == "equal"
        cells.append(since(start))
    return table_row([f"`{root.name.rpartition('-')[0]}`", *cells, f"{ready_s:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("roots", nargs="+", type=Path, metavar="FOLDER/ROW", help="the folder of one row")
    roots = parser.parse_args().roots
    print(table_head(_HEADINGS), flush=True)
    for root in roots:
        print(row(root.resolve()), flush=True)


if __name__ == "__main__":
    main()
