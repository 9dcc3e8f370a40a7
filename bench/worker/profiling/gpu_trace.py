"""Take a Chrome trace of torch's profiler, and read from it what the GPU did and when."""

import json
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torch.profiler import ProfilerActivity, profile

_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")


class KernelLaunch(NamedTuple):
    """One run of a kernel, a copy or a fill. Times are the device's, in seconds."""

    name: str
    start: float
    end: float
    label: str | None
    """Of the `record_function` in which the host launched it."""

    @property
    def seconds(self) -> float:
        return self.end - self.start


def chrome_trace(run: Callable[[], object], on_gpu: bool, record_shapes: bool = False) -> str:
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities, record_shapes=record_shapes, acc_events=True) as log:
        run()
    with tempfile.TemporaryDirectory() as folder:
        log.export_chrome_trace(f"{folder}/trace.json")
        return Path(folder, "trace.json").read_text("utf-8")


def read_launches(trace: str, label_prefix: str) -> list[KernelLaunch]:
    """In the order of their starts. Only labels with the prefix are looked at, and those must not overlap."""
    events = sorted((each for each in json.loads(trace)["traceEvents"] if "dur" in each), key=lambda each: each["ts"])
    spans = [each for each in events if each.get("cat") == "user_annotation" and each["name"].startswith(label_prefix)]
    starts, labels = [span["ts"] for span in spans], {}
    for call in (each for each in events if each.get("cat") in _LAUNCHES):
        place = bisect_right(starts, call["ts"]) - 1
        if place >= 0 and call["ts"] <= starts[place] + spans[place]["dur"]:
            labels[call["args"]["correlation"]] = spans[place]["name"]
    return [
        KernelLaunch(
            each["name"], each["ts"] / 1e6, (each["ts"] + each["dur"]) / 1e6, labels.get(each["args"]["correlation"])
        )
        for each in events
        if each.get("cat") in _ON_THE_DEVICE
    ]


def gaps(launches: Iterable[KernelLaunch]) -> Iterator[tuple[float, KernelLaunch]]:
    """How long no stream was at work, and the launch that ended that."""
    reached = None
    for launch in launches:
        if reached is not None and launch.start > reached:
            yield launch.start - reached, launch
        reached = max(launch.end, reached or launch.end)


def busy_seconds(launches: list[KernelLaunch]) -> float:
    """The time in which at least one of them was under way."""
    if not launches:
        return 0.0
    return max(each.end for each in launches) - launches[0].start - sum(seconds for seconds, _ in gaps(launches))
