"""How much longer a script takes to finish its first step through an optimized file than without flatstep.

python benchmarks/warm_start.py [FLAGS OF examples/train_gpt.py]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from racing import empty_caches, optimize

_SCRIPT = Path(__file__).parents[1] / "examples" / "train_gpt.py"
_STAND_IN = "def attach(model, optimizer): return model\ndef counts(model): pass\n"
_ROUNDS = 5


def seconds(folder: Path, steps: int, **variables: str) -> float:
    start, command = time.monotonic(), [sys.executable, str(_SCRIPT), "--steps", str(steps), *sys.argv[1:]]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return time.monotonic() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root, without = Path(folder), Path(folder, "without")
        empty_caches(root)
        without.mkdir()
        (without / "flatstep.py").write_text(_STAND_IN)
        seconds(root, 8)
        optimize("cpu", root)
        cold_s = seconds(root, 1, FLATSTEP="strict")
        rounds = [
            (seconds(root, 1, PYTHONPATH=str(without)), seconds(root, 1, FLATSTEP="strict")) for _ in range(_ROUNDS)
        ]
    eager_s, warm_s = map(median, zip(*rounds, strict=True))
    print(f"Without flatstep {eager_s:.1f} s. With it {warm_s:.1f} s, and {cold_s:.1f} s if it builds the kernels")
