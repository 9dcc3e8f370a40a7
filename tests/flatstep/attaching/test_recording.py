"""A recording is a workload like any other, stays private, and never ends the training."""

import re
import shutil
import warnings

import pytest
import torch
from torch import nn

import flatstep
from bench.gate import open_gate
from bench.options import GateOptions
from flatstep import FlatstepError
from flatstep.files.stored import StoredWorkload, only_target
from tests.commands import git
from tests.flatstep.attaching.nets import Locked, Stashing, Tied, tokens

pytestmark = pytest.mark.slow


def train(model, root, calls=3, call=lambda model: model(torch.randn(2, 4)).sum()):
    flatstep.attach(model, root=root)
    for _ in range(calls):
        call(model).backward()
    return flatstep.counts(model)


def test_it_keeps_the_commonest_calls_out_of_git(tmp_path, optimize, capsys):
    lengths = iter([3, 6, 6, 5, 6])
    counts = train(Tied(), tmp_path, 5, lambda model: model(tokens(next(lengths)))["loss"])
    assert (counts.flat, counts.eager) == (0, 5) and capsys.readouterr().err.count("flatstep loop --root") == 1
    assert only_target(tmp_path) == "cpu"
    workload = flatstep.load_workload("cpu", root=tmp_path)
    draws = {tuple(workload.batch(torch.Generator().manual_seed(seed))["0"].tolist()) for seed in range(9)}
    assert len(draws) == 9 and {len(draw) for draw in draws} == {6}
    optimize(tmp_path)
    git(tmp_path, "add", "--all")
    assert [name for name in git(tmp_path, "ls-files").split() if name.endswith(".pt") or "recording" in name] == []


def test_a_model_that_cannot_be_saved_names_its_line(tmp_path):
    with pytest.warns(UserWarning, match=r"cannot be recorded.*model.lock, which is set in nets.py, line \d+") as said:
        assert train(Locked(), tmp_path).eager == 3
    assert len(said) == 1 and re.match(r"flatstep \(test_recording.py, line \d+\)", str(said[0].message))
    assert not list(tmp_path.rglob("*.toml")) + list(tmp_path.rglob("*.pt*"))


def test_a_hook_on_an_output_that_the_model_itself_uses_is_refused(tmp_path):
    def call(model):
        kept.append(outputs := model(tokens()))
        outputs["logits"].register_hook(lambda grad: grad * 2)
        return outputs["loss"]

    kept = []
    with pytest.warns(UserWarning, match=r"cannot be recorded.*gradient of its output `logits`"):
        train(Tied(), tmp_path, call=call)
    assert not list(tmp_path.rglob("*.toml"))


def test_a_root_that_cannot_be_written_is_one_warning(tmp_path):
    (tmp_path / "targets").write_text("")
    with pytest.warns(UserWarning, match=r"cannot be recorded.*targets") as said:
        assert train(nn.Linear(4, 4), tmp_path).eager == 3
    assert len(said) == 1


def test_a_value_that_a_model_without_a_tape_leaves_behind_is_refused(tmp_path, optimize):
    model = nn.Sequential(nn.Linear(4, 4), Stashing())
    model[1].register_full_backward_hook(lambda *_: None)
    train(model, tmp_path, call=lambda model: model(torch.randn(2, 4)).sum() + model[1].penalty)
    with pytest.raises(
        FlatstepError, match=r"nets.py, line \d+ changes model.1.penalty.*\n.* cannot run on placeholders"
    ):
        optimize(tmp_path)


def test_two_models_of_one_class_get_two_workloads(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for width in (4, 8, 4):
            train(nn.Linear(4, width), tmp_path)
    assert sorted(path.stem for path in tmp_path.glob("targets/cpu/*.toml")) == ["linear", "linear_2"]


def test_what_does_not_go_with_a_recording_is_refused(tmp_path, optimize):
    with pytest.raises(FlatstepError, match=r"no workload.*flatstep.attach"):
        only_target(tmp_path)
    train(nn.Linear(4, 4), tmp_path)
    with pytest.raises(FlatstepError, match="takes its dtype from your script"):
        StoredWorkload.select("cpu", root=tmp_path, dtype="bfloat16")
    (tmp_path / "targets/cpu/recordings/linear/model.pt").write_bytes(b"cut")
    with pytest.raises(FlatstepError, match=r"does not load.*FLATSTEP=record"):
        optimize(tmp_path)
    shutil.rmtree(tmp_path / "targets/cpu/recordings")
    with pytest.raises(FlatstepError, match=r"no recording.*FLATSTEP=record"):
        optimize(tmp_path)


@pytest.fixture(scope="module")
def judge(tmp_path_factory, open_session):
    root, threads = tmp_path_factory.mktemp("root"), torch.get_num_threads()
    torch.set_num_threads(1)
    train(Tied(), root, call=lambda model: model(tokens())["loss"])
    torch.set_num_threads(threads)
    with open_session("cpu", root) as session:
        gate, files = (
            open_gate(session, GateOptions(promote_runs=1, min_speedup=50)),
            session.read(session.stored.optimized),
        )
        yield lambda code: gate.judge(files, files.carry_over(files.sources[0] + code))


HALVES = """
plain_forward, plain_backward, held = forward, backward, {{}}
def forward(weights, batch):
    outputs, saved = plain_forward(weights, batch)
    {}
    return outputs, saved
def backward(weights, batch, saved, grad_outputs):
    {}
    return plain_backward(weights, batch, saved, grad_outputs)
"""
WRONG = {
    "a wrong output": (
        HALVES.format('outputs["logits"] = outputs["logits"] + 1', ""),
        "output logits.*the first is at",
    ),
    "a global": (HALVES.format('held["saved"] = saved', 'saved = dict(held["saved"])'), "other calls came between"),
    "a write to what is saved": (
        HALVES.format(
            'saved["one"] = torch.ones(())', 'grad_outputs = {"loss": saved["one"].mul_(grad_outputs["loss"])}'
        ),
        "other calls came between",
    ),
    "a saved output": (
        HALVES.format(
            'saved["logits"], saved["copy"] = outputs["logits"], outputs["logits"].clone()',
            'grad_outputs = {"loss": grad_outputs["loss"] * saved["logits"].isnan().equal(saved["copy"].isnan())}',
        ),
        "other calls came between",
    ),
    "a gradient that is finished late": (
        """
plain_backward = backward
@torch.no_grad()
def backward(*arguments):
    grads = {}
    found = plain_backward(*arguments)
    late = {key: torch.zeros_like(grad) for key, grad in found.items()}
    grads.update(late)
    for key, grad in found.items():
        late[key].copy_(grad)
    return grads
""",
        "gradient must be final",
    ),
    "another step": ("\nplain = step\ndef step(*inputs):\n    return plain(*inputs)\n", "`step` must stay"),
}


@pytest.mark.parametrize(("code", "feedback"), WRONG.values(), ids=WRONG)
def test_the_gate_holds_a_candidate_to_both_halves(judge, code, feedback):
    result = judge(code)
    assert result.verdict in ("mismatch", "refused") and re.search(feedback, result.feedback, re.S), result.feedback
    assert "expected" not in result.feedback, "no value of the user's goes to an LLM"


def test_the_gate_passes_sound_halves(judge):
    assert (result := judge(HALVES.format("", ""))).verdict in ("inconclusive", "slower"), result.feedback
