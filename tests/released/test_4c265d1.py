"""What release 4c265d1 offered still works.

The archive is a project in which that release ran these commands, on the `model.py` in it:

    flatstep loop --target cpu --model model.py:build --llm none
    flatstep compare --target cpu --modes eager,optimized --json > comparison.json
    flatstep sweep --target cpu --grid ac=none,full --steps 2
"""

import copy
import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

import flatstep
from agent.rewrites import REWRITES
from agent.run_log import RunLog
from bench.compare.results import Comparison
from tests.commands import call, run

NAMES = {
    "agent": "Attempt Context Exhausted FlatstepError Optimizer Proposal Proposer Usage",
    "agent.events": "FORMAT Choices Started Resumed Limited Skipped Proposed Wasted "
    "Judged Promoted Stopped Profiled Measured Event EVENT",
    "bench.compare.results": "FORMAT MODES CONFIDENCE Figures ModeResult Comparison "
    "parse_modes read_baseline regressions",
    "bench.sweep.results": "FORMAT Method Point folder_name best spelt label Results",
    "flatten": "FlatstepError Workload load_step load_workload",
    "flatten.models.moe": "ExpertParallel",
    "flatstep": "main",
}
REWRITE_NAMES = "bucket_gathers bucket_reductions overlap_collectives cuda_graph "
REWRITE_NAMES += "clean_up direct_calls fuse_pointwise native_driver"


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("4c265d1.tar.gz"), tmp_path)
    return tmp_path


def succeeds(root, *arguments, start=call):
    process = start("flatstep", *arguments, cwd=root)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("module", NAMES)
def test_each_name_is_at_its_old_path(module):
    assert [name for name in NAMES[module].split() if not hasattr(import_module(module), name)] == []


def test_the_rewrites_keep_their_names():
    assert set(REWRITE_NAMES.split()) <= REWRITES.keys()


@pytest.mark.parametrize("name", flatstep.__all__)
def test_the_main_names_are_also_under_flatstep(name):
    assert getattr(flatstep, name) is getattr(import_module("agent" if name == "Optimizer" else "flatten"), name)


def test_its_log_and_its_comparison_open_whole(root):
    (folder,) = (root / "runs").iterdir()
    lines = (folder / "events.jsonl").read_text().splitlines()
    assert [json.loads(event.model_dump_json()) for event in RunLog.open(folder).events] == list(map(json.loads, lines))
    text = (root / "comparison.json").read_text()
    assert json.loads(Comparison.model_validate_json(text).model_dump_json()) == json.loads(text)
    assert "model" in succeeds(root, "status") and Path(succeeds(root, "report", folder).strip()).exists()


def test_its_sweep_is_resumed_with_nothing_to_measure(root):
    (file,) = root.glob("sweeps/*/points.jsonl")
    stored = list(map(json.loads, file.read_text().splitlines()))
    output = succeeds(root, "sweep", "--target", "cpu", "--grid", "ac=none,full", "--steps", 2, "--json")
    assert json.loads(output)["points"] == stored


def test_its_optimized_files_train_to_eagers_weights(root):
    workload = flatstep.load_workload("cpu", root=root)
    eager, flat = workload.model, copy.deepcopy(workload.model)
    steps = {eager: lambda x: workload.loss(eager, x).backward(), flat: flatstep.load_step("cpu", flat, root=root)}
    for model, step in steps.items():
        optimizer, generator = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(0)
        for _ in range(5):
            step(workload.batch(generator))
            optimizer.step()
            optimizer.zero_grad()
    assert all(map(torch.equal, eager.parameters(), flat.parameters()))


def test_its_run_replays(root):
    """It needs workers of its own, since a replay can narrow the vectors that ATen uses."""
    output = succeeds(root, "loop", "--replay", *(root / "runs").iterdir(), "--promote-runs", 1, start=run)
    assert output.count("(was faster") == 2


@pytest.mark.slow
def test_its_comparison_serves_as_a_baseline_and_the_loop_goes_on_from_its_files(root, warm):
    flags = ["--modes", "eager,optimized", "--baseline", "comparison.json", "--threshold", "99%"]
    succeeds(root, "compare", "--target", "cpu", *flags)
    assert "Byte-equal" in succeeds(root, "loop", "--target", "cpu", "--llm", "none", "--promote-runs", 1)
