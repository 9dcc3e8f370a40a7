"""The GPU's profile, from the host's real trace with a device's events made up for its ops."""

import json
import re
from unittest import mock

import pytest
import torch

from bench.worker.profiling import gpu as gpu_profile
from bench.worker.profiling.gpu_trace import KernelLaunch, busy_seconds, chrome_trace, gaps
from flatstep.training.runtime.flat_step import import_rank_file

SOURCE = """import torch


def layer(x, w):
    y = torch.mm(x, w)  # f32[1000, 1000]
    z = torch.neg(y); del y
    return z


def step(x, w):
    for _ in range(2):
        x = layer(x, w)
    return torch.abs(x[:10])
"""
KERNELS = {  # with their microseconds, and the API that launches them
    "aten::mm": ("void library::some_new_name<float>(int)", 100, "cuda_runtime"),
    "aten::neg": ("fused_neg", 4, "cuda_driver"),
    "aten::abs": ("ncclDevKernel_AllReduce", 20, "cuda_runtime"),
}


def with_a_device(run, on_gpu):
    events, added = json.loads(chrome_trace(run, on_gpu=False))["traceEvents"], []
    ops = sorted((each for each in events if each.get("name") in KERNELS), key=lambda each: each["ts"])
    outermost = [op for op in ops if not any(o["ts"] < op["ts"] < o["ts"] + o["dur"] for o in ops)]
    for number, op in enumerate(outermost):
        name, microseconds, api = KERNELS[op["name"]]
        both = {"args": {"correlation": number}}
        added.append({"cat": api, "name": "launch", "ts": op["ts"], "dur": 1, **both})
        added.append({"cat": "kernel", "name": name, "ts": 150 * number, "dur": microseconds, **both})
    return json.dumps({"traceEvents": events + added})


def test_time_goes_to_kernels_and_to_the_lines_that_launch_them(tmp_path):
    (file := tmp_path / "m_rank0.py").write_text(SOURCE)
    module, x = import_rank_file(file, SOURCE.encode()), torch.zeros(1000, 1000)
    with mock.patch.object(gpu_profile, "chrome_trace", with_a_device):
        profile = gpu_profile.GpuProfile(lambda: module.step(x, x), steps=2)
        profile.add_lines(file)
    rows = {label: float(ms) for ms, label in re.findall(r"([\d.]+) ms +\d+%  (.*)", profile.text())}
    expected = {
        "matmuls, convolutions and attention": 0.2,
        "other kernels, copies and fills": 0.008,
        "exposed communication": 0.02,
        "some_new_name<float>(int), 2 launches": 0.2,
        "line 5: torch.mm(x, w), 20 TFLOPS": 0.2,
        "line 6: torch.neg(y), 2,000 GB/s": 0.008,
        "before fused_neg": 0.1,
    }
    assert {label: rows.get(label) for label in expected} == expected, profile.text()


def test_without_kernels_it_names_the_likely_cause():
    with mock.patch.object(gpu_profile, "chrome_trace", with_a_device):
        assert "CUPTI" in gpu_profile.GpuProfile(lambda: None, steps=1).text()


def test_streams_that_overlap_count_once():
    launches = [
        KernelLaunch(name, *span, None) for name, span in {"a": (0, 5), "b": (1, 2), "c": (4, 6), "d": (9, 10)}.items()
    ]
    assert [(seconds, launch.name) for seconds, launch in gaps(launches)] == [(3, "d")]
    assert busy_seconds(launches) == pytest.approx(7)
