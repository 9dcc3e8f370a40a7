"""What earlier releases have stored still opens, whole. Each archive is a project in which that release has run.

4c265d1 ran these commands, on the `model.py` in it:

    flatstep loop --target cpu --model model.py:build --llm none
    flatstep compare --target cpu --modes eager,optimized --json > comparison.json
    flatstep sweep --target cpu --grid ac=none,full --steps 2

59ef7e9 recorded `train` of its `net.py`, which has named sizes, two variants, clipping and an optimizer. It then ran:

    flatstep loop --llm none
    flatstep ask runs/* --llm "command:cat reply.txt" --budget 1
    flatstep compare --name net --modes eager,optimized --json > comparison.json
    flatstep flatten --target cpu --model net.py:build --name small
    flatstep bench --name small --candidate FILE --promote --idea "stay awake"
    flatstep loop --name small --batch-size 5 --llm none --no-rewrites
    flatstep sweep --target cpu --name small --grid ac=none,full --steps 2
"""

import copy
import json
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import flatstep
from agent.carrying.predecessors import patches_in, predecessors
from agent.log.run_log import RunLog
from bench.compare.results import Comparison
from bench.result import BYTE_EQUAL
from flatstep.files.manifest import Manifest
from flatstep.files.recording import Recording
from flatstep.workloads.conditions import current_conditions
from tests.commands import call, run

NO_MEANING = {"clips", "unscales"}
"""Whether the script clipped and unscaled. Both are torch's own work now, whatever it does."""
MOVED = r'"flatten\.models\.(?=\w+:)', '"flatstep.workloads.models.'


def unpacked(release, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.tar.gz"), folder)
    return folder


@pytest.fixture
def root(tmp_path):
    return unpacked("4c265d1", tmp_path)


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """The project of 59ef7e9, and the module with its script."""
    monkeypatch.syspath_prepend(unpacked("59ef7e9", tmp_path))
    monkeypatch.delitem(sys.modules, "net", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield tmp_path, import_module("net")
    torch.set_num_threads(threads)


def is_within(stored, read):
    """Whether each stored field has been read."""
    if isinstance(stored, dict):
        return all(
            key in read and is_within(value, read[key]) for key, value in stored.items() if key not in NO_MEANING
        )
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(is_within, stored, read))
    return stored == read


def succeeds(root, *arguments, start=call):
    process = start("flatstep", *arguments, cwd=root)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize("release", ["4c265d1", "59ef7e9"])
def test_logs_manifests_recordings_and_comparisons_open_whole(tmp_path, release):
    root = unpacked(release, tmp_path)
    for folder in (root / "runs").iterdir():
        stored = list(map(json.loads, (folder / "events.jsonl").read_text().splitlines()))
        assert is_within(stored, [event.model_dump(mode="json") for event in RunLog.open(folder).events])
        assert Path(succeeds(root, "report", folder).strip()).exists()
    for pattern, kind in (
        ("*_manifest.json", Manifest),
        ("recording.json", Recording),
        ("comparison.json", Comparison),
    ):
        for file in root.rglob(pattern):
            read = kind.model_validate_json(file.read_text()).model_dump(mode="json")
            assert is_within(json.loads(re.sub(*MOVED, file.read_text())), read), file
    assert "cpu" in succeeds(root, "status")


@pytest.mark.parametrize(("release", "name"), [("4c265d1", "model"), ("59ef7e9", "small")])
def test_a_sweep_is_resumed_with_nothing_to_measure(tmp_path, release, name):
    (file,) = unpacked(release, tmp_path).glob("sweeps/*/points.jsonl")
    stored = list(map(json.loads, file.read_text().splitlines()))
    output = succeeds(
        tmp_path, "sweep", "--target", "cpu", "--name", name, "--grid", "ac=none,full", "--steps", 2, "--json"
    )
    assert is_within(stored, json.loads(output)["points"])


def train(net, root=None):
    model, optimizer = net.train(root)
    return (
        [x.detach().numpy().tobytes() for x in model.parameters()],
        flatstep.counts(model),
        flatstep.counts(optimizer),
    )


@pytest.mark.filterwarnings("ignore:flatstep")
def test_a_recorded_workloads_files_train_to_eagers_weights(recorded):
    root, net = recorded
    manifest = Manifest.read(path := root / "targets/cpu/optimized_models/net_manifest.json")
    here = current_conditions(torch.device("cpu"))
    manifest.conditions["device"] = here["device"]
    path.write_text(manifest.text())
    weights, calls, updates = train(net, root)
    assert weights == train(net)[0]
    if manifest.conditions["cpu_capability"] != here["cpu_capability"]:
        pytest.skip("The files were made for a CPU with other vectors, so here all calls are eager")
    assert (calls.flat, updates.flat) == (12, 11), (calls, updates)


def test_a_recording_is_flattened_again(recorded, warm):
    root, net = recorded
    succeeds(root, "flatten", "--name", "net", "--restart")
    assert (root / "targets/cpu/optimized_models/net_tape.json").exists()
    weights, calls, updates = train(net, root)
    assert weights == train(net)[0] and (calls.flat, updates.flat) == (12, 11)


def test_promoted_patches_are_told_from_rewrites(recorded, open_session):
    with open_session("cpu", recorded[0], name="small") as session:
        (old,) = predecessors(session)
    assert (old.origin, [patch.idea for patch in old.patches]) == ("superseded/small_1", ["stay awake"])
    with open_session("cpu", recorded[0], name="net") as session:
        assert (files := session.read(session.stored.optimized)).header and not patches_in(files)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="Its kernels were probed with AVX-512")
def test_a_waiting_reply_is_judged(recorded, warm):
    flags = ["--llm", "none", "--promote-runs", 1, "--min-speedup", 50, "--json"]
    summary = json.loads(succeeds(recorded[0], "loop", "--resume", min(recorded[0].glob("runs/*")), *flags))
    assert summary["attempts"][-1]["idea"] == "say what the step is" and not summary["waiting"]
    assert summary["attempts"][-1]["verdict"] in BYTE_EQUAL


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
