"""A summary of where a step's time goes, short enough for a prompt."""

import time
from collections import Counter
from collections.abc import Callable
from functools import wraps
from types import FunctionType, ModuleType
from typing import Any

from torch.profiler import ProfilerActivity, profile

_ROWS = 14
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


def summarize_ops(run: Callable[[], object], steps: int, on_gpu: bool) -> str:
    """`run` makes one step. Times are each op's own, on the device that does the work."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities, record_shapes=True, acc_events=True) as profiler:
        start = time.perf_counter()
        for _ in range(steps):
            run()
        step_ms = (time.perf_counter() - start) * 1e3 / steps

    times: dict[str, float] = {}
    calls: Counter[str] = Counter()
    matmuls: dict[str, float] = {}
    for event in profiler.key_averages(group_by_input_shape=True):
        if event.device_type.name != "CPU":
            continue  # a GPU kernel, whose time its op already has
        name = event.key.removeprefix("aten::")
        ms = (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3 / steps
        times[name] = times.get(name, 0) + ms
        calls[name] += event.count
        if name in _MATMULS:
            shapes = " x ".join(str(shape) for shape in event.input_shapes if shape)
            matmuls[f"{name} {shapes}, {event.count / steps:g} calls"] = ms

    floor_ms = sum(ms for name, ms in times.items() if name in _MATMULS or "attention" in name)
    lines = [f"Ops by their own time, in a step of {step_ms:.2f} ms under the profiler:"]
    lines += _rows({f"{name}, {calls[name] / steps:g} calls": ms for name, ms in times.items()}, step_ms)
    lines += _rows({"outside ATen: Python, dispatch, own kernels, waiting": step_ms - sum(times.values())}, step_ms)
    lines += _rows({"all matmuls, convolutions and attention together": floor_ms}, step_ms)
    return "\n".join(lines + (["Matmuls by shape:", *_rows(matmuls, step_ms)] if matmuls else []))


def summarize_functions(run: Callable[[], object], steps: int, module: ModuleType) -> str:
    times: dict[str, float] = {}
    calls: Counter[str] = Counter()

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            times[name] = times.get(name, 0) + (time.perf_counter() - start) * 1e3 / steps
            calls[name] += 1
            return result

        return call

    functions = {name: item for name, item in vars(module).items() if isinstance(item, FunctionType)}
    vars(module).update({name: timed(name, function) for name, function in functions.items()})
    start = time.perf_counter()
    for _ in range(steps):
        run()
    step_ms = (time.perf_counter() - start) * 1e3 / steps
    vars(module).update(functions)
    rows = _rows({f"{name}, {calls[name] / steps:g} calls": ms for name, ms in times.items()}, step_ms)
    return "\n".join([f"Functions by host time, callees included, in a step of {step_ms:.2f} ms:", *rows])


def _rows(times_ms: dict[str, float], step_ms: float) -> list[str]:
    largest = sorted(times_ms.items(), key=lambda item: -item[1])[:_ROWS]
    return [f"{ms:10.3f} ms {ms / step_ms:4.0%}  {label}" for label, ms in largest]
