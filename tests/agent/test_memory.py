import pytest

from agent import Exhausted, Optimizer
from agent.log.events import Judged, Promoted
from agent.log.run_log import RunLog
from tests.agent.patches import FILE, RIGHT, WRONG, Scripted, patch
from tests.agent.scripted_gate import ScriptedGate
from tests.candidates import SLEEP

REPAIR = patch("repair", "    return -loss, grads\n", "    return loss, grads\n")
LOST = patch("lost", "    no such line\n", "")


@pytest.fixture
def benchmarked(monkeypatch):
    digests, judge = [], ScriptedGate.judge
    monkeypatch.setattr(ScriptedGate, "judge", lambda *given: digests.append(given[2].digest) or judge(*given))
    return digests


def optimize(root, proposer, **flags):
    with Optimizer("cpu", root=root, proposer=proposer, rewrites=False, promote_runs=1, **flags) as optimizer:
        return optimizer.run()


def test_what_was_judged_is_remembered_within_a_run_and_across_runs(root, scripted_gate, benchmarked):
    first, again = optimize(root, Scripted(WRONG, WRONG.replace("negate", "flip")))
    assert again.verdict == "mismatch" and again.feedback.startswith("This is the code of attempt 1, so")
    assert again.feedback.endswith(first.feedback) and len(benchmarked) == 1

    (root / "runs/damaged").mkdir()
    (root / "runs/damaged/events.jsonl").write_text("{}\n")
    later = Scripted(WRONG, RIGHT, WRONG)
    attempts = optimize(root, later)
    assert "earlier runs tried\n\n- mismatch: negate the loss. " in later.prompts[0]
    assert "attempt 1 of run " in attempts[0].feedback
    assert [each.verdict for each in attempts] == ["mismatch", "faster", "mismatch"]
    assert len(benchmarked) == 3, "against a new incumbent it is a new question"


def test_a_small_patch_repairs_a_rejected_one(root, scripted_gate):
    incumbent, events = (root / FILE).read_text(), []
    proposer = Scripted(RIGHT + LOST + WRONG, "BASE: 1", "BASE: 9", f"BASE: attempt 2\n{REPAIR}")
    attempts = optimize(root, proposer, on_event=events.append)
    assert [each.verdict for each in attempts] == ["bad_reply", "mismatch", "bad_reply", "faster"]
    assert '"BASE: 1" brings back' in attempts[0].feedback and "+    return -loss, grads" in proposer.prompts[1]
    assert "no attempt 9" in attempts[2].feedback
    assert (root / FILE).read_text().partition("\n")[2] == incumbent.replace(SLEEP, "")
    assert [type(each) for each in events if isinstance(each, Judged | Promoted)] == [*[Judged] * 4, Promoted]


def test_near_misses_are_tried_together_at_no_cost_to_the_budget(root, scripted_gate):
    naps = [f"    time.sleep({seconds})\n" for seconds in (0.051, 0.052)]
    (root / FILE).write_text((root / FILE).read_text().replace(SLEEP, "".join(naps)))
    proposer = Scripted(patch("wake early", naps[0], ""), WRONG, patch("wake late", naps[1], ""), "not asked for")
    attempts = optimize(root, proposer, min_speedup=3, budget=3)
    assert [each.verdict for each in attempts] == ["inconclusive", "mismatch", "inconclusive", "faster"]
    assert (attempts[-1].source, attempts[-1].idea) == ("near-misses", "wake early; wake late")
    assert "sleep" not in (root / FILE).read_text()


def test_a_reply_that_never_reached_the_log_is_not_asked_for_again(root, scripted_gate, monkeypatch):
    append = RunLog.append

    def dies_first(log, event):
        if event.event == "proposed":
            raise KeyboardInterrupt
        append(log, event)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(RunLog, "append", dies_first)
        optimize(root, Scripted(RIGHT))
    with Optimizer.resume(next((root / "runs").iterdir()), proposer=Scripted()) as optimizer:
        assert optimizer.step().promoted
        with pytest.raises(Exhausted):
            optimizer.step()
