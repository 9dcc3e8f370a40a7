"""How much of a step's values is zero, or is never read. Only shares leave this module, and no value."""

import linecache
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch

from flatstep.files.layout import Layout

_LEAST_TIME_SHARE = 0.001  # a line that takes less only looks a tensor up, or makes a view of it
_LEAST_ZEROS = 0.15  # dropout usually makes fewer
_MOST_ROWS = 20


class _Seen(NamedTuple):
    nbytes: int
    zeros: float
    zero_rows: float


class Zeros:
    """Is shown each value that a line of a rank file makes."""

    def __init__(self, file: Path, line_seconds: Mapping[int, float]) -> None:
        least_s = _LEAST_TIME_SHARE * sum(line_seconds.values())
        self._file, self._costly = str(file), {line for line, seconds in line_seconds.items() if seconds >= least_s}
        self._seen: dict[str, list[_Seen]] = defaultdict(list)
        self._unread: dict[str, float] = {}

    def see(self, line: int, name: str, tensor: torch.Tensor) -> None:
        if type(tensor) is not torch.Tensor or not (
            tensor.is_floating_point() and tensor.itemsize > 1 and tensor.dim()
        ):
            return
        if "rows.of(" in linecache.getline(self._file, line):
            self._unread[f"line {line}: {name}"] = 1 - tensor.mean().item()
        elif line in self._costly and tensor.numel():
            zeros = 1 - tensor.count_nonzero().item() / tensor.numel()
            rows = 1 - tensor.any(-1).float().mean().item() if zeros >= _LEAST_ZEROS else 0
            self._seen[f"line {line}: {name}, {Layout.of(tensor)}"].append(_Seen(tensor.nbytes, zeros, rows))

    def lines(self) -> list[str]:
        sparse = {label: seen for label, seen in self._seen.items() if mean(x.zeros for x in seen) >= _LEAST_ZEROS}
        largest = sorted(sparse, key=lambda label: -sum(x.nbytes * x.zeros for x in sparse[label]))[:_MOST_ROWS]
        rows = [f"  {label}: {_shares(sparse[label])}" for label in sparse if label in largest]
        rows += [
            f"  {label} marks {share:.0%} of the rows as unread by the loss" for label, share in self._unread.items()
        ]
        if not rows:
            return [f"No large value is {_LEAST_ZEROS:.0%} zeros or more."]
        return ["Values with many zeros, on one batch. A row is along the last dimension:", *rows]


def _shares(calls: list[_Seen]) -> str:
    rows = [each.zero_rows for each in calls]
    spread = f" ({min(rows):.0%} to {max(rows):.0%} by call)" if max(rows) - min(rows) > 0.05 else ""
    return f"{mean(each.zeros for each in calls):.0%} zeros, and {mean(rows):.0%} of the rows are all zeros{spread}"
