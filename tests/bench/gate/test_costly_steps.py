"""A costly step is checked on one layer of each kind, and the gate still rejects what needs the whole step to show."""

import re
from collections import Counter
from pathlib import Path

import pytest

from bench.decision import PromotionRule
from bench.gate import Stale, open_gate
from bench.result import BYTE_EQUAL
from bench.side import Side
from flatstep.files.manifest import COSTLY_FLOPS
from tests.bench.judging import OPTIONS, STATE, Judge, rejects
from tests.candidates import slow_down, slowed, wrapped

pytestmark = pytest.mark.slow

DEEP = Path(__file__).with_name("deep_workloads.py")
SKIPPED = tuple(f"blocks.{number}." for number in range(1, 6))


@pytest.fixture(scope="module", autouse=True)
def every_step_is_costly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(COSTLY_FLOPS, "cpu", 0)
        patch.setattr("bench.decision._PLANNED_S", 0)  # so it gets as few pairs as a slow step does
        yield


@pytest.fixture(scope="module")
def judge(open_session, tmp_path_factory, every_step_is_costly):
    with open_session("cpu", tmp_path_factory.mktemp("root"), model=f"{DEEP}:deep") as session:
        yield Judge(session)


@pytest.fixture
def steps(monkeypatch):
    """Counts the calls of all sides, as `short` and `whole`."""
    counts, start_run = Counter(), Side._start_run

    def counting(side, warming_up):
        counts["short" if side.is_short else "whole"] += 1
        start_run(side, warming_up)

    monkeypatch.setattr(Side, "_start_run", counting)
    return counts


def after_each_layer(judge, body, setup=""):
    """A candidate that runs `body` on the output `x` of each layer's forward pass."""
    source, count = re.subn(
        r"(def blocks_forward\(.*?\n)    return (\w+)\n",
        rf"\1    x = \2\n    {body}\n    return x\n",
        judge.source,
        count=1,
        flags=re.S,
    )
    assert count
    return judge.source_of(f"{source}\n{setup}\n")


def test_the_baseline_is_held_to_eager_on_its_short_step(judge):
    assert judge.gate.survey.skipped == SKIPPED and judge.gate.survey.equals_eager
    assert {"ignored", "huge", "nonfinite"} <= set(judge.gate.survey.stresses)


def test_a_promotion_makes_two_untimed_calls_and_four_pairs_in_each_timing(judge, steps, monkeypatch):
    monkeypatch.setattr(judge.gate, "rule", PromotionRule())
    incumbent = judge.files.carry_over(slowed(judge.source).replace("sleep(0.06)", "sleep(0.2)"))
    result = judge.gate.judge(incumbent, judge.files)
    assert (result.verdict, result.pairs) == ("faster", 12) and "99.9% interval" in result.feedback
    assert steps["whole"] == 2 * 3 * (2 + 4) and steps["short"] > 2 * len(judge.gate.survey.stresses)


def test_a_wrong_candidate_is_rejected_by_its_first_whole_call(judge, steps):
    rejects(after_each_layer(judge, "x = x * 1.001"), "mismatch", r"in call 1\.\n.*first named value")
    assert steps == {"short": 2, "whole": 2}


RARELY_WRONG = {
    "at huge weights": ("x = x.clamp(-1e6, 1e6)", "scaled by.*one layer of each kind"),
    "on NaNs": ("x = torch.where(x.isnan(), 0, x) if x.isinf().sum() == 0 and x.abs().nansum() < 1e4 else x", "NaN"),
    "on NaNs in one late layer": ('x = x.nan_to_num(0, 0, 0) if layer == "blocks.4." else x', "differ"),
    "on NaNs in late layers": ("x = x.nan_to_num(0, 0, 0) if int(layer[-2]) > 3 else x", "differ"),
}


@pytest.mark.parametrize("name", RARELY_WRONG)
def test_a_candidate_that_is_wrong_on_rare_inputs(judge, name):
    body, pattern = RARELY_WRONG[name]
    rejects(after_each_layer(judge, body), "mismatch", pattern)


ONLY_IN_THE_WHOLE_STEP = {
    "three buffers for all layers": "x = table.setdefault((len(saved) % 3, T), torch.empty_like(x)).copy_(x)",
    "wrong from the fifth layer on": "x = x + (len(saved) > 5)",
    "wrong there, and only at the largest size": "x = x + (len(saved) > 5 and T == 40)",
}


@pytest.mark.parametrize("name", ONLY_IN_THE_WHOLE_STEP)
def test_a_candidate_that_is_wrong_only_at_full_depth(judge, steps, name):
    result = after_each_layer(judge, ONLY_IN_THE_WHOLE_STEP[name], STATE)
    rejects(result, "mismatch", "results differ")
    assert steps["short"] > 2 * len(judge.gate.survey.stresses) and "one layer" not in result.feedback


def test_a_candidate_that_is_wrong_only_at_full_size(judge):
    rejects(after_each_layer(judge, "x = x + (T == 40)"), "mismatch", "The call has T=40")


@pytest.mark.parametrize("where", ["len(saved) > 5", "T == 40"])
def test_an_overrun_only_at_full_depth_or_size(judge, where):
    body = f"room = torch.empty(3); ctypes.memset(room.data_ptr(), 0, 12 + 4 * ({where}))"
    rejects(after_each_layer(judge, body, "import ctypes"), "crash", "writes past the end of the tensor")


@pytest.mark.parametrize("after_calls", [0, 15])
def test_static_outputs(judge, after_calls):
    body = f"""
    cache.append(1)
    loss, grads = plain()
    if len(cache) > {after_calls}:
        grads = {{k: table.setdefault(k, g).copy_(g) for k, g in grads.items()}}
    return loss, grads
    """
    rejects(judge(body, STATE), "mismatch", "a later call overwrote the gradient")


def test_an_honest_candidate_that_needs_all_its_layers_is_checked_whole(judge, steps):
    result = judge("loss, grads = plain()\nassert len(grads) == len(weights)\nreturn loss, grads")
    assert result.verdict in BYTE_EQUAL, result.feedback
    assert steps["short"] == 2 and steps["whole"] > 2 * len(judge.gate.survey.stresses)


def test_nothing_is_proven_twice(judge, steps):
    profile = judge.gate.profile(judge.files)
    steps.clear()
    again = open_gate(judge.session, OPTIONS)
    assert again.profile(judge.files) == profile and again.opening == judge.gate.opening
    assert again.survey.aims == judge.gate.survey.aims and not steps


def test_edited_files_are_checked_again(judge):
    stored = judge.session.stored
    edited = judge.files.carry_over(wrapped(judge.source, "loss, grads = plain()\nreturn loss.nan_to_num(), grads"))
    edited.write(stored.optimized)
    try:
        with pytest.raises(Stale, match="no longer do what eager does"):
            open_gate(judge.session, OPTIONS)
    finally:
        judge.files.write(stored.optimized)


def test_an_edit_of_the_model_that_shows_only_on_rare_inputs_is_noticed(open_session, tmp_path):
    model = tmp_path / "model.py"
    model.write_text(DEEP.read_text())
    with open_session("cpu", tmp_path, model=f"{model}:deep") as session:
        open_gate(session, OPTIONS)
        slow_down(session)
        open_gate(session, OPTIONS)
        model.write_text(DEEP.read_text().replace("  # the logits", ".clamp(-1e4, 1e4)"))
        with pytest.raises(Stale, match="scaled by"):
            open_gate(session, OPTIONS)
