"""A process's resident memory, as the kernel reports it."""

import re
from pathlib import Path
from typing import NamedTuple


class Resident(NamedTuple):
    """In bytes, and without libraries and other mapped files where the kernel tells them apart."""

    now: int
    peak: int


def resident_memory(pid: int | str = "self") -> Resident:
    return parse_status(Path(f"/proc/{pid}/status").read_text())


def parse_status(text: str) -> Resident:
    """Some containers, such as gVisor's, give VmRSS alone. A process that has ended gives nothing."""
    sizes = {key: int(kilobytes) << 10 for key, kilobytes in re.findall(r"(\w+):\s+(\d+) kB", text)}
    whole, files = sizes.get("VmRSS", 0), sizes.get("RssFile", 0)
    return Resident(whole - files, sizes.get("VmHWM", whole) - files)
