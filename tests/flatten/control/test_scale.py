import json

import pytest

from flatstep.errors import FlatstepError
from flatstep.files.presets import PRESETS
from flatten.control.baseline import flatten
from flatten.control.dry_run import dry_run
from tests.commands import call


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layers"), [("llama3_8b", 32), pytest.param("qwen3_8b", 36, marks=pytest.mark.exhaustive)]
)
def test_a_dry_run_of_an_8b_model_is_small_unverified_and_not_promotable(tmp_path, model, layers):
    flags = ["--target", "cpu_tp2_fsdp4", "--model", model]
    result = call("flatten", *flags, "--dry-run", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["verified"] is False and "unverified" in result.stderr
    assert report["file_bytes"] < 60_000 and 0 < report["estimated_tokens"] < 30_000
    assert report["collectives"]["all_gather on fsdp"] == 2 * layers + 1
    assert report["collectives"]["reduce_scatter on fsdp"] == layers + 1
    assert 8 << 30 < report["estimated_peak_memory_bytes"] < 30 << 30
    assert [str(path) for path in tmp_path.rglob("*") if path.is_file()] == [report["file"]]
    result = call("bench", *flags, "--candidate", report["file"], "--promote", cwd=tmp_path)
    assert result.returncode == 2 and "dry run" in result.stderr


@pytest.mark.slow
def test_checkpointing_lowers_the_peak_and_a_dry_run_foresees_it(open_session, tmp_path):
    peaks = {}
    for ac in ("none", "selective", "full"):
        with open_session("cpu", tmp_path, model="llama3_small", name=ac, ac=ac, batch_size=4) as session:
            flatten(session)
            with session.start_rank("tests.jobs:Inspector", trusted=True) as flat:
                flat.call("rank.load", folder=str(session.stored.flattened), name=ac)
                peaks[ac] = flat.call("allocated_peak")[0]
    assert peaks["full"] < 0.9 * peaks["selective"] < 0.8 * peaks["none"]
    assert dry_run(session.stored, print).estimated_peak_memory_bytes == pytest.approx(peaks["full"], rel=0.1)


def test_weights_that_cannot_fit_are_refused_before_any_worker_starts(open_session, tmp_path, monkeypatch):
    monkeypatch.setattr("flatten.control.session.free_host_bytes", lambda: 24 << 30)
    assert PRESETS["llama3_8b"].config.parameters == pytest.approx(8_030_261_248, rel=1e-4)
    with pytest.raises(FlatstepError, match=r"cannot fit on cpu_fsdp2.* 89.7 GiB, and 24.0 GiB is free.*--dry-run"):
        open_session("cpu_fsdp2", tmp_path, model="llama3_8b")


def test_activations_that_cannot_fit_are_refused_before_any_is_made(flattened):
    with pytest.raises(FlatstepError, match="cannot fit on cpu: the step"):
        flattened("cpu", "llama3_debug", seq_len=4096, batch_size=4096)
