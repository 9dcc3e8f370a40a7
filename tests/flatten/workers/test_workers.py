"""Starting teams, and what a rank finds on its machine."""

import subprocess
import sys

import pytest
import torch

from flatstep.errors import FlatstepError
from flatstep.files.target import Target
from flatten.jobs import gpu
from flatten.jobs.resident import parse_status
from flatten.workers.hardware import Card, check_cards
from flatten.workers.team import TeamFailure
from flatten.workers.torchrun import _environment
from tests.commands import workload

STARTER = "tests.jobs:BadStarter"


@pytest.fixture
def session(open_session, tmp_path, monkeypatch):
    said = []
    with open_session("cpu", tmp_path, said.append, model=workload("stack")) as session:
        session.said = said
        yield session


@pytest.mark.parametrize("fault", ["die", "hang", "network"])
def test_a_start_that_fails_once_is_tried_again(session, tmp_path, monkeypatch, fault):
    session.start(STARTER, fault=fault, tally=str(tmp_path / "warm"), failures=0).close()
    monkeypatch.setattr("flatten.control.launcher._START_TIMEOUT_S", 2)
    with session.start(STARTER, fault=fault, tally=str(tmp_path / "tally"), failures=1) as team:
        assert team.call("starts") == [2]
    assert "started again" in session.said[-1]


@pytest.mark.parametrize(("fault", "starts"), [("die", 3), ("code", 1)])
def test_a_start_that_cannot_work_is_given_up(session, tmp_path, fault, starts):
    with pytest.raises(TeamFailure):
        session.start(STARTER, fault=fault, tally=str(tmp_path / "tally"), failures=99)
    assert len((tmp_path / "tally").read_text()) == starts


def test_a_killed_build_leaves_no_lock(session, tmp_path):
    for _ in range(2):  # closing a team kills it
        with session.start(STARTER, fault="code", tally=str(tmp_path / "tally"), failures=0) as team:
            assert team.call("begin_build", 30, lock=str(tmp_path / "lock")) == [True]
    script = f"from torch.utils.file_baton import FileBaton; print(FileBaton({str(tmp_path / 'lock')!r}).try_acquire())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


@pytest.mark.parametrize(
    ("status", "now", "peak"),
    [
        ("VmHWM:\t  90 kB\nVmRSS:\t  70 kB\nRssAnon:\t  45 kB\nRssFile:\t  20 kB\nRssShmem:\t  5 kB\n", 50, 70),
        ("VmSize:\t900 kB\nVmRSS:\t70 kB\nVmData:\t60 kB\n", 70, 70),
        ("State:\tZ (zombie)\n", 0, 0),
    ],
    ids=["Linux", "gVisor", "ended"],
)
def test_resident_memory_is_read_from_what_the_kernel_gives(status, now, peak):
    assert parse_status(status) == (now << 10, peak << 10)


def test_a_card_in_exclusive_mode_is_named_as_the_cause(monkeypatch):
    def busy(_):
        raise torch.AcceleratorError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr(gpu.os, "environ", {"LOCAL_RANK": "1"})
    monkeypatch.setattr(torch.cuda, "set_device", busy)
    monkeypatch.setattr(gpu, "compute_mode", lambda _: 3)
    with pytest.raises(FlatstepError, match=r"GPU 1 of .* is in exclusive-process mode"):
        gpu.claim_gpu(one_card=False)
    monkeypatch.setattr(gpu, "compute_mode", lambda _: 0)
    with pytest.raises(torch.AcceleratorError):
        gpu.claim_gpu(one_card=False)


def test_nvls_is_off_unless_the_user_sets_it():
    assert gpu.nccl_variables({}, one_card=False) == {"NCCL_NVLS_ENABLE": "0"}
    assert gpu.nccl_variables({"NCCL_NVLS_ENABLE": "1"}, one_card=False) == {}


def test_ranks_on_one_card_each_claim_a_host_and_need_one_card():
    assert len({gpu.nccl_variables({"RANK": rank}, one_card=True)["NCCL_HOSTID"] for rank in "012"}) == 3
    target = Target.parse("H100-sm90_OneCard_fsdp4_tp2")
    assert (str(target), target.world_size) == ("h100-sm90_tp2_fsdp4_onecard", 8)
    check_cards(target, [Card("NVIDIA H100 80GB HBM3", "sm90")], "2.11", needed=8)
    with pytest.raises(FlatstepError, match=r"needs 1 x H100.*--target cpu_tp2_fsdp4\.$"):
        check_cards(target, [], "2.11")
    for pointless in ("cpu_fsdp2_onecard", "h100-sm90_onecard"):
        with pytest.raises(FlatstepError, match="for several ranks on a GPU"):
            Target.parse(pointless)


def test_nccl_debug_goes_to_a_file(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("NCCL_DEBUG", raising=False)
    monkeypatch.delenv("NCCL_DEBUG_FILE", raising=False)
    assert "NCCL_DEBUG_FILE" not in _environment(1, "lo")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    assert _environment(1, "lo")["NCCL_DEBUG_FILE"] == f"{tmp_path}/flatstep/nccl-%h-%p.log"
    assert (tmp_path / "flatstep").is_dir()
    monkeypatch.setenv("NCCL_DEBUG_FILE", "mine.log")
    assert _environment(1, "lo")["NCCL_DEBUG_FILE"] == "mine.log"
