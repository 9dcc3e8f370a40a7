import csv
import json

import pytest

from bench.sweep.grid import read_grid, workloads
from bench.sweep.measuring import Measurer
from bench.sweep.results import Method, Point, Results
from flatstep.errors import FlatstepError
from tests.commands import run, workload

METHOD = Method(target="cpu_fsdp2", mode="eager", warmup=0, steps=1, max_memory=None)


@pytest.mark.slow
def test_a_sweep_goes_past_failures_names_the_best_and_resumes(tmp_path):
    flags = ["--model", workload("fails_at_three"), "--grid", "batch-size=4,3,20000000,512", "--max-memory", "300MiB"]

    def sweep():
        process = run("flatstep", "sweep", "--target", "cpu", *flags, "--steps", 3, "--json", cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout), process.stderr

    found, said = sweep()
    points = found["points"]
    assert [(each["settings"]["batch_size"], each["status"]) for each in points] == [
        (4, "ok"),
        (3, "error"),
        (20_000_000, "oom"),
        (512, "ok"),
    ]
    assert (
        "three is a crowd" in points[1]["reason"]
        and f"Best that fits: batch_size={found['best']['settings']['batch_size']}" in said
    )
    assert found["best"]["throughput"] == max(points[0]["throughput"], points[3]["throughput"])
    assert points[3]["throughput"] == pytest.approx(512_000 / points[3]["step_time_ms"])
    assert all(
        points[3][name] > 0 for name in ("forward_ms", "backward_ms", "optimizer_ms", "mfu", "peak_memory_bytes")
    )

    (folder,) = (tmp_path / "sweeps").iterdir()
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    lines = (folder / "points.jsonl").read_text().splitlines(keepends=True)
    assert list(map(json.loads, lines)) == points
    (folder / "points.jsonl").write_text("".join(lines[:3]) + lines[3][:40])
    resumed, said = sweep()
    assert resumed["points"][:3] == points[:3] and resumed["points"][3]["status"] == "ok" and "3 of 4 points" in said
    assert list(map(json.loads, (folder / "points.jsonl").read_text().splitlines())) == resumed["points"]
    with (folder / "points.csv").open(encoding="utf-8-sig") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["ok", "error", "oom", "ok"]


def test_a_sharded_point_counts_all_ranks_tokens_and_no_recomputation(open_session, tmp_path):
    with open_session("cpu_fsdp2", tmp_path) as session, Measurer(METHOD, 60, print) as measurer:
        measurer._pools[1] = session.pool
        (stored,) = workloads({"ac_save": [["silu"]]}, "cpu_fsdp2", tmp_path, {"seq_len": 8})
        point = measurer.measure(stored)
        assert (point.unit, point.throughput) == ("tokens", pytest.approx(32_000 / point.step_time_ms))
        grid = {"ac": ["none", "full"], "peak_tflops": [1]}
        plain, again = map(measurer.measure, workloads(grid, "cpu_fsdp2", tmp_path, {"model": workload("stack")}))
    assert plain.mfu * plain.step_time_ms == pytest.approx(again.mfu * again.step_time_ms) != 0


def test_a_grid_as_flags_and_as_a_file(tmp_path):
    (tmp_path / "g.toml").write_bytes(
        b'\xef\xbb\xbf[grid]\r\nAC = ["none", "selective"]\r\nac-save = [["mm", "silu"], []]\r\n'
    )
    for given in ([str(tmp_path / "g.toml")], ["ac=none, selective", "ac_save=mm+silu,none"]):
        found = [
            (each.settings.ac, each.settings.ac_save) for each in workloads(read_grid(given, 4), "cpu", tmp_path, {})
        ]
        assert found == [("none", None), ("selective", ("mm", "silu")), ("selective", ())]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["batchsize=1"], "Did you mean batch_size"),
        (["batch_size=1,x"], "batch_size = 'x'"),
        (["batch_size="], "no value"),
        (["ac=none", "AC=full"], "twice"),
        (["batch_size=1,2,3", "seq_len=1,2"], "6 points, and the most is 5"),
        (["model=llama3_tiny,lama"], "Unknown model"),
        (["grid.toml"], "no file"),
        ([], "Give a grid"),
    ],
)
def test_a_bad_grid_is_refused(tmp_path, grid, message):
    with pytest.raises(FlatstepError, match=message):
        workloads(read_grid(grid, 5), "cpu", tmp_path, {})


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    results = Results(tmp_path)
    point = Point(settings={"model": "@a.py:f", "n": -1}, status="error", reason=' =HYPERLINK("x"),\nb', method=METHOD)
    results.write_table([point], ["model", "n"])
    with results.table.open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["model"], row["n"], row["reason"]) == ("'@a.py:f", "-1", "'" + point.reason)


def test_a_sweep_in_which_no_point_runs_fails(tmp_path):
    (tmp_path / "model.py").write_text("def build():\n    raise ValueError('mine')\n")
    process = run(
        "flatstep", "sweep", "--target", "cpu", "--model", "model.py:build", "--grid", "ac=none", "--json", cwd=tmp_path
    )
    assert process.returncode == 1 and "No point ran" in process.stderr
    assert [point["status"] for point in json.loads(process.stdout)["points"]] == ["error"]
