"""The limits of a quick trial."""

import pytest

from bench.gate import quick
from tests.bench.judging import Judge

PRIVATE = """
import torch, flatstep
def build():
    batch = lambda _: torch.full((2, 2), 4242.5)
    return flatstep.Workload(model=torch.nn.Linear(2, 1), batch=batch, loss=lambda model, x: model(x).sum())
"""


@pytest.fixture
def judge(judges):
    return judges("cpu")


def run(judge, code, candidate=None):
    return judge.gate.try_out(judge.files, candidate, code)


@pytest.mark.parametrize(
    ("code", "verdict", "output"),
    [
        ("print('before')\n1 / 0", "crash", "before\nline 2, in <module>: 1 / 0\nZeroDivisionError"),
        ("def (", "crash", "SyntaxError"),
        ("values('nothing')", "crash", "names no tensor in call 0 of nothing"),
        ("import ctypes; ctypes.string_at(0)", "crash", "SIGSEGV"),
        ("print('é' * 10**7)", "ran", "9,984,001 more characters are not shown"),
    ],
)
def test_a_snippet_ends_with_its_cause_and_a_bounded_output(judge, code, verdict, output):
    result = run(judge, code)
    assert result.verdict == verdict and output in result.output and len(result.output) < 2 * quick.MOST_OUTPUT


def test_a_snippet_that_goes_on_is_stopped_and_keeps_its_output(judge, monkeypatch):
    monkeypatch.setattr(quick, "_LEAST_SECONDS", 0.2)
    result = run(judge, "print('so far')\nwhile True:\n    try: pass\n    except Exception: pass")
    assert result.verdict == "timeout" and result.output.startswith("so far\nThe snippet was stopped")


def test_a_snippet_gets_stand_ins_for_a_build_functions_batch(open_flattened, tmp_path):
    (file := tmp_path / "private.py").write_text(PRIVATE)
    with open_flattened("cpu", tmp_path / "root", model=f"{file}:build") as session:
        result = run(Judge(session), "print(batch, values('step'))")
    assert result.verdict == "ran" and "tensor(" in result.output and "4242.5" not in result.output


def test_a_snippet_runs_in_the_sandbox(judge, tmp_path):
    assert run(judge, f"open({str(tmp_path / 'out')!r}, 'w')").verdict == "crash"
    assert not list(tmp_path.iterdir())


def test_a_snippet_runs_beside_its_candidate_unless_that_is_refused(judge):
    result = run(judge, "print(MINE)", judge.files.carry_over(judge.source + "MINE = 7\n"))
    assert (result.verdict, result.output) == ("equal", "7")
    result = run(judge, "print(1)", judge.files.carry_over(judge.source + "import gc\n"))
    assert (result.verdict, result.output) == ("refused", "")
