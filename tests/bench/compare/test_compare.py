import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import flatstep
from bench.compare import results, text, timing
from bench.compare.results import Comparison, ModeResult
from flatten.control.baseline import flatten
from tests.benchmarks.stand_in import classifier
from tests.candidates import slow_down
from tests.commands import run, workload

NOTING = """
import os

import torch
from torch import nn

from flatstep import Workload


def loss(model, batch):
    with open({notes!r}, "a") as notes:
        print(os.getpid(), file=notes)
    return model(batch).float().square().mean()


def build():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1)) for _ in range(2)))
    return Workload(model, lambda generator: torch.randn(6, 4, generator=generator), loss)
"""


def test_the_command_compares_profiles_and_notices_a_regression(open_session, tmp_path):
    with open_session("cpu", tmp_path, model=workload("few_tokens"), name="m") as session:
        flatten(session)
        slow_down(session)
    (tmp_path / "old.json").write_text(json.dumps({"modes": {"optimized": {"speedup": 50}, "flat": {"speedup": 0.01}}}))
    flags = ["--modes", "Eager, eager_default,flat,optimized", "--steps", 6, "--per-step", "--profile", "--json"]
    process = run("flatstep", "compare", "--target", "cpu", *flags, "--baseline", "old.json", cwd=tmp_path)
    assert process.returncode == 1, process.stderr
    found = json.loads(process.stdout)
    assert list(found["modes"]) == ["eager", "eager-default", "flat", "optimized"] and found["tokens_per_step"] == 16
    assert [each.split()[:2] for each in found["regressions"]] == [["optimized", "fell"]]
    for mode in ("eager", "flat", "optimized"):
        figures = found["modes"][mode]
        assert (figures["bitwise"], figures["equal_outputs"], len(figures["steps"])) == (True, 4, 6)
        assert figures["tokens_per_second"] == pytest.approx(16_000 / figures["step_time_ms"])
        assert figures["mfu"] == pytest.approx(100 * figures["tflops"] / found["peak_tflops"])
        assert json.loads((tmp_path / f"profiles/cpu/m_{mode}_rank0.json").read_text())["traceEvents"]
    assert found["modes"]["optimized"]["step_time_ms"] > 60
    assert (
        re.search(r"Overall +[\d.]+ ± [\d.]+ \[[\d.]+, [\d.]+\]", process.stderr)
        and "matmuls, convolutions" in process.stderr
    )


def test_a_rank_file_is_timed_behind_its_guards_and_after_its_only_check(open_session, tmp_path, monkeypatch):
    (file := tmp_path / "noting.py").write_text(NOTING.format(notes=str(notes := tmp_path / "notes")))
    monkeypatch.setattr(timing, "lead_in_steps", lambda *_: 2)
    with open_session("cpu", tmp_path, model=f"{file}:build", ac="full", autocast=True) as session:
        flatten(session)
        notes.unlink()
        flat = timing.Race(session, ["flat"], warmup=1, steps=3).run().modes["flat"]
        eager_calls = Counter(notes.read_text().split())
        assert flat.bitwise and sorted(eager_calls.values()) == [1, 1 + 1 + 3 * (2 + 1)]

        file.write_text(file.read_text().replace("Dropout(0.1)", "Dropout(0.2)"))
        optimized = timing.Race(session, ["optimized"], warmup=0, steps=1).run().modes["optimized"]
    assert ".p is 0.2, and was 0.1" in optimized.error


@pytest.mark.parametrize(("device", "step_s", "count"), [("cpu", 0.01, 0), ("cuda", 0.05, 5), ("cuda", 1, 2)])
def test_on_a_gpu_a_timed_step_follows_a_quarter_second_of_steps(device, step_s, count):
    assert timing.lead_in_steps(device, step_s) == count


def test_a_recorded_workload_is_timed_through_attach(open_session, tmp_path):
    model, batch = classifier()
    flatstep.attach(model, optimizer := torch.optim.AdamW(model.parameters()), root=tmp_path)
    for _ in range(2):
        model(**batch(0))["loss"].backward()
        optimizer.step()
    with open_session("cpu", tmp_path) as session:
        comparison = timing.Race(session, ["optimized"], warmup=1, steps=2).run(profiles=tmp_path / "profiles")
    (result,) = comparison.modes.values()
    assert result.bitwise and "_NodeBackward" in Path(result.traces[0]).read_text()


@pytest.mark.slow
def test_a_sharded_model_is_timed_through_load_step(open_session, tmp_path):
    with open_session("cpu_fsdp2", tmp_path, model=workload("stack")) as session:
        flat = timing.Race(session, ["flat"], warmup=1, steps=2).run().modes["flat"]
    assert flat.bitwise, flat.error


@pytest.mark.slow
def test_compile_gets_the_loss_too_and_a_mode_that_fails_is_a_row(open_session, tmp_path):
    with open_session("cpu", tmp_path, model=workload("breaks_its_graph")) as session:
        comparison = timing.Race(session, ["compile-blocks", "compile", "flat"], warmup=1, steps=1).run()
    compiled, outer, flat = comparison.modes.values()
    assert compiled.graph_breaks == {} and any("graph_break" in reason for reason in outer.graph_breaks)
    assert compiled.speedup > 0 and "Python" in flat.error
    assert re.search(r"flat .* did not run.*Graph breaks in compile: [1-9]", text.describe(comparison, False), re.S)


@pytest.mark.parametrize(("now", "count"), [(1.91, 0), (1.89, 1), (None, 1)])
def test_a_fall_of_more_than_the_threshold_is_a_regression(now, count):
    old, new = (Comparison(modes={"optimized": ModeResult(speedup=each)}) for each in (2, now))
    assert len(results.regressions(old, new, 0.05)) == count
