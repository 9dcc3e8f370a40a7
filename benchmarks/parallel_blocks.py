"""`attach` on a Llama under tp2 x fsdp2 with sequence parallelism, beside eager and torch.compile on each block.

    python benchmarks/parallel_blocks.py [FLAGS OF examples/train_parallel.py]

It starts its own ranks. Each step is a whole one, with AdamW, and ends when all ranks have ended it.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch.distributed as dist
from racing import empty_caches, optimize, ratio_of_times, table_head, table_row
from scripts import race

import flatstep
from flatstep.files.stored import only_target

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import train_parallel

_LAYOUT = ["--tp", "2", "--fsdp", "2"]
_SIZES = [
    "--width 64 --layers 4 --length 32",
    "--width 256 --layers 6 --length 128",
    "--width 768 --layers 4 --length 256",
]
_WARM_UP, _ROUNDS = 18, 30  # so that the timed steps hold only one that is checked against eager
_HEADINGS = "Flags | Eager, ms | torch.compile, ms | flatstep, ms | Over eager | Over compile | Time to result, s"


def row(flags: list[str]) -> str:
    options = train_parallel.parse([*_LAYOUT, *flags])
    ranks = options.pp * options.fsdp * options.cp * options.tp
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as root:
        empty_caches(Path(root))
        run = partial(
            subprocess.run, cwd=root, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, stdout=sys.stderr
        )
        run([*torchrun, train_parallel.__file__, *_LAYOUT, *flags, "--steps", "4"])
        seconds = optimize(only_target(Path(root)), root)
        run([*torchrun, str(Path(__file__).resolve()), *_LAYOUT, *flags])
        times = json.loads(Path(root, "times.json").read_bytes())
    cells = [f"`{' '.join(flags)}`", *(f"{median(each) * 1e3:.0f}" for each in times.values())]
    return table_row(
        [*cells, *(ratio_of_times(times[x], times["ours"]) for x in ("eager", "compile")), f"{seconds:.0f}"]
    )


def _compile_blocks(model: Any) -> None:
    for block in model.layers.values():
        block.compile()


def _on_each_rank() -> None:
    options = train_parallel.parse()
    mesh = train_parallel.start(options)
    ways: dict[str, Callable[[Any], object]] = {"eager": id, "compile": _compile_blocks, "ours": flatstep.attach}
    trainings = {name: train_parallel.Training(options, mesh, prepare) for name, prepare in ways.items()}

    def step(name: str) -> None:
        trainings[name].step()
        dist.barrier()

    times = race({name: partial(step, name) for name in trainings}, _WARM_UP, _ROUNDS)
    counts = flatstep.counts(trainings["ours"].model)
    if trainings["eager"].checksum() != trainings["ours"].checksum() or counts.eager > 1:
        raise flatstep.FlatstepError(f"The result differs from eager, or did not run: {counts}")
    if dist.get_rank() == 0:
        Path("times.json").write_text(json.dumps(times))
    train_parallel.finish()


if __name__ == "__main__":
    if "RANK" in os.environ:
        _on_each_rank()
    else:
        print(table_head(_HEADINGS), flush=True)
        for flags in [sys.argv[1:]] if sys.argv[1:] else map(str.split, _SIZES):
            print(row(flags), flush=True)
