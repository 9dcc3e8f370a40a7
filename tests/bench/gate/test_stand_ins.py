"""Whatever a candidate says while it holds the user's data stays out of the feedback."""

import re

import pytest
import torch
from torch import nn

import flatstep
from flatten.jobs.stand_in_data import stand_in_for
from tests.bench.judging import OPTIONS, Judge, rejects

pytestmark = pytest.mark.slow

PATCH = """
plain_forward = forward
def forward(weights, batch):
    outputs, saved = plain_forward(weights, batch)
    labels, bias = batch["1"].tolist(), weights["layer.bias"].tolist()
    {}
    return outputs, saved
"""


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 8)
        nn.init.constant_(self.layer.bias, 0.4242)

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.layer(x), labels.where(labels < 0, labels % 8))}


@pytest.fixture(scope="module")
def judge(open_session, tmp_path_factory):
    root, threads = tmp_path_factory.mktemp("private"), torch.get_num_threads()
    torch.set_num_threads(1)
    model = flatstep.attach(Classifier(), root=root)
    for _ in range(3):
        model(torch.randn(40, 4), torch.tensor([7771113, -100, -100, 7771111] * 10))["loss"].backward()
    torch.set_num_threads(threads)
    with open_session("cpu", root) as session:
        yield Judge(session, OPTIONS.updated(min_speedup=50))


@pytest.mark.parametrize(
    ("line", "verdict", "feedback"),
    [
        ("assert False, (labels, bias)", "crash", r"AssertionError: \(\[.*-100.*stand-in data"),
        ("import os; os.write(2, str((labels, bias)).encode()); os._exit(1)", "crash", r"-100.*stand-in data"),
        ("assert max(labels) < 7e6, (labels, bias)", "crash", "depends on the values"),
        ("outputs[str((labels, bias))] = outputs['loss']", None, "stand-in data"),
        ("outputs['loss'] = outputs['loss'] + 1", "mismatch", "output loss"),
    ],
    ids=["a message", "last words", "only on the real data", "a name", "other bits"],
)
def test_feedback_comes_from_stand_ins(judge, line, verdict, feedback):
    result = judge.source_of(judge.source + PATCH.format(line))
    rejects(result, verdict or result.verdict, feedback)
    assert not re.search(r"777111|0\.424", result.feedback)


def test_a_trial_has_only_stand_ins(judge):
    candidate = judge.files.carry_over(judge.source + PATCH.format("assert False, (labels, bias)"))
    look = judge.gate.try_out(judge.files, None, "print(batch['1'].tolist(), weights['layer.bias'].tolist())")
    for result, verdict in ((look, "ran"), (judge.gate.try_out(judge.files, candidate), "crash")):
        assert result.verdict == verdict and "-100" in result.text and not re.search(r"777111|0\.424", result.text)


def test_a_stand_in_keeps_masks_padding_and_ignored_labels_and_nothing_else():
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(64) < torch.tensor([[9], [40]])
    for kept in (mask, mask.long(), (~mask) * -1e9, torch.arange(64)[None]):
        assert torch.equal(stand_in_for(kept, generator), kept)
    tokens = torch.randint(1, 30000, (2, 64), generator=generator)
    for fill in (0, -100):
        found = stand_in_for(real := tokens.where(mask, fill), generator)
        assert torch.equal(found == real, ~mask) and found.max() <= real.max()
    for labels in (torch.eye(64), torch.zeros(64, dtype=torch.long).index_fill(0, torch.tensor(5), 9)):
        assert not stand_in_for(labels, generator)[labels == 0].eq(0).all()
    values = torch.randn(64, generator=generator)
    assert not torch.isin(stand_in_for(values, generator), values).any()
