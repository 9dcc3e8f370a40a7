"""Say which stage a command is in, and how long that will still take."""

import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def counted(status: Callable[[str], None], stage: str, items: Collection[Item]) -> Iterator[Item]:
    """Yields the items, and before each tells `status` how far the stage is. Those so far give the pace."""
    start = time.monotonic()
    for done, item in enumerate(items):
        left = time_left((time.monotonic() - start) / done * (len(items) - done)) if done else ""
        status(f"{stage}, {done + 1} of {len(items)}{left}")
        yield item


def time_left(seconds: float) -> str:
    """The end of a status line."""
    return f", about {duration(max(seconds, 1))} left"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
