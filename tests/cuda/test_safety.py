"""CUDA kernels between poisoned margins, and what is handed to compute-sanitizer and taken from it."""

import shlex

import pytest
import torch

from bench.worker.safety.cuda_sanitizer import Launches
from bench.worker.safety.fences import POISONS, Fences
from bench.worker.safety.launch_again import launch_again
from bench.worker.safety.lines import Lines
from tests.random_programs import HEAD

SOURCE = """
#include "kit.h"
KERNEL(64) k(const float* x, float* y) {{
  {body}
}}
"""
RIGHT = "y[threadIdx.x] = 2 * x[threadIdx.x];"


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
def saved(card, tmp_path):
    """Launches that have seen one kernel run twice, and the folder that they saved it in."""
    source, scratch = SOURCE.format(body=RIGHT), tmp_path / "saved"
    scratch.mkdir()
    (file := tmp_path / "m_rank0.py").write_text(f"import torch\n\nSOURCE = r'''{source}'''\n")
    kit, launches = kit_of(card, tmp_path), Launches(Lines(file))
    launches.take_over(kit)
    kernel = kit["CudaLibrary"](source).kernel("k", "f32[64] -> f32[64]", blocks=1, threads=64)
    with launches.saving(scratch):
        kernel(kernel(torch.ones(64, device=card.device)))
    return launches, next(scratch.iterdir())


def test_each_kernels_first_launch_can_be_repeated_from_what_was_saved(saved):
    (y,) = launch_again(saved[1])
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
def test_a_report_in_compute_sanitizers_form_is_read(saved, tmp_path, monkeypatch, report, key, words):
    """A script stands in for the tool, so this shows how a report is read and not that the tool gives it."""
    (tool := tmp_path / "compute-sanitizer").write_text(
        f'#!/bin/sh\n[ "$2" = racecheck ] || exit 0\necho {shlex.quote(report)}\nexit "$4"\n'
    )
    tool.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert words in saved[0].sanitize()[key]
