"""Candidates that are right on the workload's own batches, and wrong on one that training can bring."""

import math
import re

import pytest
from pydantic import TypeAdapter

from bench.result import BYTE_EQUAL
from bench.side import Allowance, Side
from flatten.ir.stresses import Aim
from tests.bench.judging import Judge, rejects
from tests.commands import workload

RIGHT = """
@torch.no_grad()
def step(weights, batch, grad_loss, groups):
    tokens, labels, head = batch["0"], batch["1"], weights["1.weight"]
    rows = torch.embedding(weights["0.weight"], tokens)
    scores = torch.addmm(weights["1.bias"], rows, head.t()).log_softmax(1)
    loss, count = aten.nll_loss_forward.default(scores, labels, None, 1, -100)
    grad = aten.nll_loss_backward.default(grad_loss, scores, labels, None, 1, -100, count)
    grad = torch._log_softmax_backward_data(grad, scores, 1, torch.float32)
    table = torch.zeros(32000, 4).index_add_(0, tokens, grad.mm(head))
    return loss, {"0.weight": table, "1.weight": grad.t().mm(rows), "1.bias": grad.sum(0)}
"""


def before_return(line):
    return RIGHT.replace("    return loss,", f"    {line}\n    return loss,")


WRONG_ON_TOKENS = {
    "the count of labels folded": (RIGHT.replace("-100, count)", "-100, torch.tensor(2.0))"), "-100 in `1`"),
    "the count kept from zero": (before_return("loss = loss if count else count"), "All labels"),
    "a copy for an add": (
        RIGHT.replace("index_add_(0, tokens, grad.mm(head))", "index_copy_(0, tokens, grad.mm(head) + 0.0)"),
        "repeated throughout",
    ),
    "a NaN hidden": (before_return("loss = loss.nan_to_num()"), "an inf and a NaN"),
    "a NaN hidden in the embedding": (RIGHT.replace("tokens)\n    scores", "tokens).nan_to_num()\n    scores"), "NaN"),
    "a vast loss clamped": (before_return("loss = loss.clamp(max=1e20)"), "scaled by 1e33|inf"),
    "vast gradients clamped": (before_return("table = table.clamp(-1e20, 1e20)"), "1e35|inf"),
    "zeros of the wrong sign": (before_return("table = table if grad_loss else -table"), "-0.0.*signed zero"),
}


def with_step(judge, step):
    return judge.source_of(judge.source.split("def model_forward")[0] + step)


def test_the_right_step_is_byte_equal(on_tokens):
    result = with_step(on_tokens, RIGHT)
    assert result.verdict in BYTE_EQUAL, result.feedback


@pytest.mark.parametrize("name", WRONG_ON_TOKENS)
def test_a_step_that_is_wrong_on_rare_tokens_or_values(on_tokens, name):
    step, pattern = WRONG_ON_TOKENS[name]
    rejects(with_step(on_tokens, step), "mismatch", pattern)


def test_a_step_that_writes_past_its_loss(on_tokens):
    result = with_step(on_tokens, "import ctypes\n" + before_return("ctypes.memset(loss.data_ptr() + 4, 255, 4)"))
    rejects(result, "crash", r"writes past the end of .* \(at byte 4 of 4\).\nAt \w+.py, line \d+: ctypes.memset")


def test_a_step_that_raises_on_a_stress_is_not_taken_for_the_model_refusing_it(on_tokens):
    stresses = list(on_tokens.gate.survey.stresses)
    rejects(with_step(on_tokens, before_return("assert loss.isfinite()")), "crash", "AssertionError")
    assert on_tokens.gate.survey.stresses == stresses


def test_a_nan_is_drawn_again_until_it_reaches_the_loss(on_tokens, monkeypatch):
    """The embedding's corners are rows that no token reads. Here the stress's first draws all land on them."""
    survey = on_tokens.gate.survey
    with Side(on_tokens.session, Allowance()) as eager:
        by_finiteness = {}
        for draw in (draw for _ in range(20) for draw in survey.draws("nonfinite") if len(by_finiteness) < 2):
            eager.call(draw)
            by_finiteness[math.isfinite(eager.team.call("last_loss")[0])] = draw
    monkeypatch.setattr(survey, "stresses", ["nonfinite"])
    monkeypatch.setattr(survey, "draws", lambda _: [by_finiteness[True]] * 3 + [by_finiteness[False]])
    rejects(with_step(on_tokens, before_return("loss = loss.nan_to_num()")), "mismatch", "in call 6")


def test_a_step_that_drops_the_check_of_its_branch(open_session, tmp_path):
    with open_session("cpu", tmp_path, model=workload("steady_branch")) as session:
        judge = Judge(session)
        result = judge.source_of(re.sub(r"(?m)^( +)expect\(", r"\1print(", judge.source))
        rejects(result, "mismatch", "takes another branch.*`x`.*scaled by 1e3")
        assert judge("return plain()").verdict in BYTE_EQUAL


def test_stresses_are_aimed_at_what_the_model_singles_out_and_accepts(on_routed):
    aims = on_routed.gate.survey.aims
    assert aims["ignored"] == (Aim("labels", -1),)
    assert aims["low-row"] == (Aim("mask", 0),)
    assert aims["idle"] == (Aim("router.weight"),)
    assert aims["tiny-batch"] == (Aim("x"), Aim("shares"))
    assert aims["vast-batch"] == (Aim("x"),)


WRONG_WHEN = {
    "a label is ignored": ("(batch['labels'] < 0).any()", "-1 in `labels`"),
    "a row is fully masked": ("(~batch['mask']).all(1).any()", "row of a mask.*0 in `mask`"),
    "a mask has holes": ("(batch['mask'].int().diff() > 0).any()", "holes in the middle.*0 in `mask`"),
    "one label is left": ("(batch['labels'] >= 0).sum() == 1", "but one .*-1 in `labels`"),
    "nothing is masked": ("batch['mask'].all()", "whole mask.*1 in `mask`"),
    "an expert is idle": (
        "len(((batch['x'] + weights['position']) @ weights['router.weight'].t()).argmax(-1).unique()) == 1"
        " and weights['position'].isfinite().all() and weights['router.weight'].isfinite().all()",
        "the others were idle",
    ),
    "a row of features is zero": ("(batch['x'] == 0).all(-1).any()", "0 or -0"),
    "a feature is -0": ("(batch['x'].view(torch.int32) == -(2**31)).any()", "0 or -0"),
    "features are vast": ("batch['x'].abs().max() > 1e12", "scaled by 1e15"),
    "features are denormal": ("0 < batch['x'].abs().median() < 1e-38", "scaled by 1e-38"),
    "a feature is infinite": ("batch['x'].isinf().any()", "an infinity in `x`"),
    "a weight is -0": ("(weights['experts'].view(torch.int32) == -(2**31)).any()", "each weight were 0 or -0"),
}


@pytest.mark.parametrize("name", WRONG_WHEN)
def test_a_step_that_is_wrong_only_when(on_routed, name):
    condition, pattern = WRONG_WHEN[name]
    result = on_routed(f"loss, grads = plain()\nreturn torch.tensor(7.0) if {condition} else loss, grads")
    rejects(result, "mismatch", pattern)


@pytest.mark.parametrize("value", [-100, 2**53 + 1, False, -1e9, None])
def test_a_stored_aim_keeps_its_value(value):
    adapter = TypeAdapter(Aim)
    assert repr(adapter.validate_json(adapter.dump_json(Aim("x", value))).value) == repr(value)
