"""CUDA kernels between poisoned margins, and what is handed to compute-sanitizer and taken from it."""

import shlex
import socket
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench.worker.safety import cuda_sanitizer
from bench.worker.safety.cuda_sanitizer import Launches
from bench.worker.safety.fences import POISONS, Fences
from bench.worker.safety.launch_again import launch_again
from bench.worker.safety.lines import Lines
from bench.worker.safety.machine_code import machine_code
from flatten.kit.cuda_library import build_cubin
from tests.random_programs import HEAD

SOURCE = """
#include "kit.h"
KERNEL(64) k(const float* x, float* y) {{
  {body}
}}
"""
RIGHT = "y[threadIdx.x] = 2 * x[threadIdx.x];"
RIGHT_SOURCE = SOURCE.format(body=RIGHT)


def kit_of(card, folder):
    return card.load(f"{HEAD}import runpy\nkit = runpy.run_path({str(folder / 'm_kit.py')!r})").kit


def fenced_launch(card, folder, body, poison):
    """The result, and the damage to the margins."""
    library = kit_of(card, folder)["CudaLibrary"](SOURCE.format(body=body))
    kernel = library.kernel("k", "f32[64] -> f32[64]", blocks=1, threads=64)
    if card.stand_in:  # a card does not stop an access beside a tensor, so here the emulation must not either
        set_sizes = library._driver.set_tensor_sizes
        library._driver.set_tensor_sizes = lambda sizes, count: set_sizes(type(sizes)(*[4096] * count), count)
    fences = Fences(card.device, lambda: 7, guard_pages=False)
    fences.poison = poison
    with fences:
        y = kernel(torch.ones(64, device=card.device))
    fences.check(fences.live)
    return y, fences.damage


@pytest.mark.parametrize("poison", POISONS)
def test_a_right_kernel_leaves_the_margins_and_its_result_as_they_were(card, tmp_path, poison):
    y, damage = fenced_launch(card, tmp_path, RIGHT, poison)
    assert damage is None and y.eq(2).all()


def test_a_write_past_the_end_damages_the_margin(card, tmp_path):
    assert fenced_launch(card, tmp_path, "y[threadIdx.x + 1] = 0;", POISONS[0])[1] == (7, 256, 256)


def test_a_sum_into_the_margin_shows_under_the_second_poison(card, tmp_path):
    damage = fenced_launch(card, tmp_path, f"{RIGHT} if (!threadIdx.x) y[70] += 1;", POISONS[1])[1]
    assert damage.offset // 4 == 70


@pytest.mark.parametrize("body", ["y[threadIdx.x] = x[threadIdx.x + 1];", f"if (threadIdx.x < 63) {RIGHT}"])
def test_a_read_past_the_end_or_an_unwritten_element_brings_the_poison_into_the_result(card, tmp_path, body):
    y, damage = fenced_launch(card, tmp_path, body, POISONS[0])
    assert damage is None and y.isnan().nonzero().tolist() == [[63]]


@pytest.fixture
def save(card, tmp_path, monkeypatch):
    """Gives launches that have seen the kernel `k` run twice, and the folders that they saved it in."""
    monkeypatch.setattr(cuda_sanitizer, "cache_folder", lambda: tmp_path / "cache")

    def save(source=RIGHT_SOURCE, threads=64):
        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        (file := tmp_path / "m_rank0.py").write_text(f"import torch\n\nSOURCE = r'''{source}'''\n")
        kit, launches = kit_of(card, tmp_path), Launches(Lines(file))
        launches.take_over(kit)
        kernel = kit["CudaLibrary"](source).kernel("k", "f32[64] -> f32[64]", blocks=1, threads=threads)
        with launches.saving(scratch):
            kernel(kernel(torch.ones(64, device=card.device)))
        return launches, list(scratch.iterdir())

    return save


@pytest.fixture
def sanitizer(tmp_path, monkeypatch):
    """A script stands in for the tool, so these tests show how a report is read and not that the tool gives it."""

    def install(racecheck_report=None):
        failing = (
            f'[ "$2" = racecheck ] && echo {shlex.quote(racecheck_report)} && exit "$4"' if racecheck_report else ""
        )
        (tool := tmp_path / "compute-sanitizer").write_text(f'#!/bin/sh\necho "$2" >> "$0.log"\n{failing}\nexit 0\n')
        tool.chmod(0o700)
        return lambda: tool.with_suffix(".log").read_text().split()

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    return install


def test_each_kernels_first_launch_can_be_repeated_from_what_was_saved(save):
    (y,) = launch_again(*save()[1])
    assert y.eq(2).all()


RACE = """========= COMPUTE-SANITIZER
========= Error: Race reported between Write access at k+0x70 in /tmp/source:4
=========     and Read access at widen+0x90 in /tmp/kit.h:30 [64 hazards]
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"""
UNSUPPORTED = "========= COMPUTE-SANITIZER\n========= Error: Device not supported."


@pytest.mark.parametrize(
    ("report", "key", "words"),
    [
        (RACE, "fault", f"racecheck found a fault.\nAt m_rank0.py, line 6: {RIGHT}\nError: Race reported"),
        (UNSUPPORTED, "note", "could not run its racecheck: Error: Device not supported."),
    ],
    ids=["a race", "no support"],
)
def test_a_report_in_compute_sanitizers_form_is_read_and_the_kernel_has_not_passed(save, sanitizer, report, key, words):
    sanitizer(report)
    for _ in range(2):
        assert words in save()[0].sanitize()[key]


def test_a_tool_that_cannot_run_stops_no_other_and_a_sandbox_is_named_with_its_cure(save, sanitizer):
    tools_run, (launches, _) = sanitizer(UNSUPPORTED), save()
    assert "--sandbox off" not in launches.sanitize()["note"] and tools_run()[-1] == "synccheck"
    with mock.patch.object(socket, "socket", side_effect=PermissionError):
        assert "--sandbox off" in launches.sanitize()["note"]


def test_a_launch_that_has_passed_is_not_repeated_until_it_changes(save, sanitizer):
    tools_run = sanitizer()
    with_another = RIGHT_SOURCE.replace("KERNEL", "KERNEL(32) other(float* y) { *y = 1; }\nKERNEL")
    for source in (RIGHT_SOURCE, with_another):
        assert save(source)[0].sanitize() == {} and len(tools_run()) == 4
    assert save(threads=32)[1], "another launch of the same code"
    assert save(RIGHT_SOURCE.replace("2 *", "3 *"))[1], "other code"


@pytest.mark.parametrize(("old", "new"), [("+ 5", "+ 6"), ("{1, 2}", "{1, 3}"), ("s[64]", "s[32]")])
def test_a_kernels_machine_code_covers_what_it_calls_its_constants_and_its_shared_memory(old, new):
    source = """
    __constant__ float table[] = {1, 2};
    __device__ __noinline__ float helper(float x) { return x + 5; }
    extern "C" __global__ void k(float* y) {
      __shared__ float s[64];
      s[threadIdx.x] = helper(*y), __syncthreads(), *y = s[threadIdx.x ^ 1] * table[blockIdx.x];
    }"""
    first, second = (build_cubin(each, "sm_90").read_bytes() for each in (source, source.replace(old, new)))
    assert machine_code(first, "k") != machine_code(second, "k")
