"""Record a row of `make bench` into a folder, as its script's first run would. `flatstep loop` can then work there."""

import argparse
from pathlib import Path

from real_speedups import record

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", help="such as minilm")
    parser.add_argument("root", type=Path)
    flags = parser.parse_args()
    record(f"real_workloads:{flags.row}", 1, flags.root.resolve())
