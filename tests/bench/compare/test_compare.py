import json
import re

import pytest

from bench.compare import results, text, timing
from bench.compare.results import Comparison, ModeResult
from flatten.control.baseline import flatten
from tests.candidates import slow_down
from tests.commands import run, workload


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
    assert re.search(r"Overall +[\d.]+ ± [\d.]+ \[[\d.]+, [\d.]+\]", process.stderr) and "the floor" in process.stderr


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
