"""Read the null device's list of launches, in a process that runs on it."""

import os
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    name: str


def launches(call):
    file = Path(os.environ["NULL_DEVICE_LAUNCHES"])
    file.write_text("")
    call()
    lines = (line.split(" ", 2) for line in file.read_text().splitlines())
    return [Launch(*(tuple(map(int, each.split(","))) for each in sizes), name) for *sizes, name in lines]
