"""What workers can see and reach, and what happens when the world around the files changes."""

from dataclasses import replace

import psutil
import pytest

from bench.gate import Gate, Stale, open_gate
from bench.result import BYTE_EQUAL
from flatstep.files.rank_files import RankFiles
from flatstep.files.stored import StoredWorkload
from flatten.control.session import Session
from tests.bench.judging import OPTIONS, Judge, rejects
from tests.candidates import slow_down
from tests.commands import WORKLOADS, workload


def test_candidates_run_without_secrets(open_session, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "HF_TOKEN", "PGPASSWORD", "OPENAI_API_KEYS"):
        monkeypatch.setenv(name, f"dummy-value-of-{name}")
    with Session(StoredWorkload.select("cpu", root=tmp_path, model=workload("stack")), print) as session:
        result = Judge(session)("import os\nraise ValueError([k for k, v in os.environ.items() if 'dummy-value' in v])")
        assert session.pool.scratch.stat().st_mode & 0o777 == 0o700
    rejects(result, "crash", r"ValueError: \[\]")


@pytest.mark.slow
def test_nothing_listens_beyond_loopback(judges):
    session = judges("cpu_fsdp2").session
    torchrun = psutil.Process(session.pool.torchrun.process.pid)
    with session.start_rank("flatten.jobs.sampler:Sampler"):
        sockets = [
            each for process in (torchrun, *torchrun.children(recursive=True)) for each in process.net_connections()
        ]
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening and set(listening) <= {"127.0.0.1", "::1"}
    assert not torchrun.net_connections()


def test_a_model_that_branches_on_its_weights_skips_that_stress(open_session, tmp_path):
    model = tmp_path / "model.py"
    model.write_text(
        WORKLOADS.read_text().replace('(batch["x"].abs() < 100).all()', "(model.head.weight.abs() > 1e-9).any()")
    )
    said = []
    with open_session("cpu", tmp_path, said.append, model=f"{model}:steady_branch") as session:
        gate, files = open_gate(session, OPTIONS), session.read(session.stored.optimized)
        assert any("does not run on tiny weights" in line for line in said)
        gate.survey.stresses.append("tiny")  # as if the survey's one draw had taken the traced branch
        assert gate.judge(files, files).verdict in BYTE_EQUAL and "tiny" not in gate.survey.stresses
        gate.survey.stresses.append("tiny")
        gate.measure(files.carry_over(files.text + "# not yet checked\n"))  # raises unless they equal eager
        assert "tiny" not in gate.survey.stresses


def test_a_changed_model_is_noticed(open_session, tmp_path):
    model = tmp_path / "model.py"
    model.write_text(WORKLOADS.read_text())
    with open_session("cpu", tmp_path, model=f"{model}:stack") as session:
        open_gate(session, OPTIONS)
        model.write_text(WORKLOADS.read_text().replace("F.gelu", "F.silu"))
        open_gate(session, OPTIONS)
        assert "silu" in session.read(session.stored.optimized).text, "with no work to lose, it is flattened again"
        incumbent = slow_down(session)
        model.write_text(WORKLOADS.read_text())
        with pytest.raises(Stale, match=r"(?s)no longer do what eager does.*--restart"):
            open_gate(session, OPTIONS)
        assert session.read(session.stored.optimized) == incumbent


def test_changed_conditions_are_named_and_the_files_checked_again(judges, tmp_path, open_session):
    judge, said = judges("cpu"), []
    with open_session("cpu", tmp_path, said.append, model=workload("stack")) as session:
        manifest = judge.gate.manifest.model_copy(deep=True)
        manifest.conditions |= {"torch": "2.0.0", "device": "another CPU"}
        support = judge.files.support | {f"{judge.files.name}_manifest.json": manifest.text().encode()}
        files: RankFiles = replace(judge.files, support=support)
        files.write(session.stored.flattened), files.write(session.stored.optimized)
        gate = Gate(session, OPTIONS)  # raises unless the files equal eager
        gate.as_proven(files).write(session.stored.optimized)
        assert session.manifest(session.stored.optimized).conditions == judge.gate.survey.conditions
    assert any("was 2.0.0" in line and "was another CPU" in line for line in said)
