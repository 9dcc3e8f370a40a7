"""Recording beside other scripts, and on a machine that is short of something."""

import json
import multiprocessing
import os
import signal

import pytest
import torch
from torch import nn

import flatstep
from flatstep import FlatstepError
from flatstep.training.attaching import bound_file, snapshot
from flatstep.workloads.models.recorded import load_recording
from flatten.kit.library import cached
from tests.small_disk import run_on_small_disk


def train(root, width=4, between=lambda: None):
    model = flatstep.attach(nn.Linear(width, 4), root=root)
    for _ in range(3):
        model(torch.randn(2, width)).sum().backward()
        between()
    return flatstep.counts(model)


def in_another_process(function, *arguments):
    """Its exit status. After a fork, autograd runs only if this process has no threads for it."""
    context = multiprocessing.get_context("spawn")
    (process := context.Process(target=function, args=arguments)).start()
    process.join()
    return process.exitcode


def widths_in(root):
    loaded = (load_recording(folder, {}) for folder in sorted(root.glob("targets/cpu/recordings/*/")))
    return [(model.in_features, batches[0]["0"].shape[1]) for model, _, batches in loaded]


def record_and_be_killed_in_the_next(root):
    def save_half(value, file, groups):
        file.write(b"half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    train(root, 16)
    snapshot.save = save_half
    train(root, 32)


def test_scripts_that_record_at_once_keep_apart_and_a_killed_one_leaves_nothing(tmp_path):
    others = iter([lambda: in_another_process(record_and_be_killed_in_the_next, tmp_path)])
    statuses = []
    train(tmp_path, 8, lambda: statuses.extend(other() for other in others))
    assert statuses == [-signal.SIGKILL]
    (tmp_path / "targets/cpu/recordings/linear_3").rmdir()  # it is empty
    assert widths_in(tmp_path) == [(8, 8), (16, 16)]
    train(tmp_path, 64)  # a later script does not replace them either
    assert widths_in(tmp_path) == [(8, 8), (16, 16), (64, 64)]


def record_too_much(root):
    with pytest.warns(UserWarning, match="the disk of .* is full"):
        assert train(root, 2**19).eager == 3
    assert not list(root.rglob("*.pt*"))


@pytest.mark.slow
def test_a_full_disk_is_named(tmp_path):
    run_on_small_disk(record_too_much, tmp_path)


def test_a_recording_of_another_python_is_refused_with_the_cause(tmp_path):
    train(tmp_path)
    facts = tmp_path / "targets/cpu/recordings/linear/recording.json"
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"python": "3.9"}))
    with pytest.raises(FlatstepError, match=r"made with Python 3\.9"):
        widths_in(tmp_path)


def test_a_missing_compiler_is_named_and_records_no_second_workload(tmp_path, optimize, monkeypatch):
    train(tmp_path)
    stored = optimize(tmp_path, rewrite=True)
    with (stored.optimized / "linear_rank0.py").open("a") as file:
        file.write("\nfrom flatten.kit.library import Library\nLibrary('int never_built;')\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    bound_file._loaded.cache_clear()
    with pytest.warns(UserWarning, match="compiler"):
        assert train(tmp_path).eager == 3
    assert [path.stem for path in tmp_path.glob("targets/cpu/*.toml")] == ["linear"]


def test_a_file_of_the_build_cache_that_was_cut_is_made_again(tmp_path):
    def built():
        return cached([str(tmp_path)], ".so", lambda path: path.write_text("whole"))

    built().write_text("wh")
    assert built().read_text() == "whole"
