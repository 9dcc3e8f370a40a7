"""What the loop does when noise hides a gain. The noise is scripted, since a test cannot rely on a busy machine."""

from agent import Optimizer
from agent.commands.report.page import page
from bench.summary import describe_against
from tests.agent.patches import RIGHT, Scripted
from tests.agent.scripted_gate import ScriptedGate


def noisy(result, speedup=1.08):
    return result.model_copy(update={"verdict": "inconclusive", "speedup": speedup, "interval": (0.77, 1.78)})


def test_the_last_rewrite_is_judged_again_and_its_gain_is_then_called_unproven(root, scripted_gate, monkeypatch):
    judged = []
    monkeypatch.setattr("agent.proposers.built_in.rewrites_for", lambda *_: {"direct_calls": "call ATen directly"})
    monkeypatch.setattr(
        ScriptedGate, "judge", lambda gate, _, files: judged.append(files.digest) or noisy(gate.opening)
    )
    with Optimizer("cpu", root=root, llm="none") as optimizer:
        assert len(optimizer.run()) == 2
    assert len(judged) == 2 and judged[0] == judged[1]
    assert "Attempt 2 measured 1.080x, but that gain is not proven" in optimizer.log.summary()["stopped"]


def test_a_rewrite_that_may_lose_is_not_hidden_among_the_others(root, scripted_gate, monkeypatch):
    names = ["clean_up", "direct_calls", "overlap_weight_gradients", "cuda_graph"]
    monkeypatch.setattr("agent.proposers.built_in.rewrites_for", lambda *_: {name: name for name in names})
    monkeypatch.setattr("agent.proposers.built_in.run_rewrite", lambda _, old, name, *__: f"{old.text}{name} = 1\n")

    def judge(gate, _, files):
        loses = "overlap_weight_gradients" in files.text
        return gate.opening.model_copy(update={"verdict": "slower" if loses else "faster"})

    monkeypatch.setattr(ScriptedGate, "judge", judge)
    with Optimizer("cpu", root=root, llm="none") as optimizer:
        assert [(each.source, each.promoted) for each in optimizer.run()] == [
            ("rewrite:clean_up+direct_calls", True),
            ("rewrite:overlap_weight_gradients", False),
            ("rewrite:cuda_graph", True),
        ]


def test_a_noisy_verdict_stands_for_one_run_and_a_noisy_result_is_measured_for_longer(root, scripted_gate, monkeypatch):
    flags = {"root": root, "rewrites": False, "promote_runs": 1}
    with monkeypatch.context() as patched, Optimizer("cpu", proposer=Scripted(RIGHT, RIGHT), **flags) as optimizer:
        patched.setattr(ScriptedGate, "judge", lambda gate, *_: noisy(gate.opening))
        assert "not benchmarked again" in optimizer.run()[1].feedback

    asked = []
    with Optimizer("cpu", proposer=Scripted(RIGHT), **flags) as optimizer:
        assert optimizer.step().promoted
        monkeypatch.setattr(
            ScriptedGate, "measure", lambda gate, _, timings=1: asked.append(timings) or noisy(gate.opening)
        )
        result = optimizer.measure()
    assert asked == [1, 3]
    assert "This gain is not proven" in describe_against("eager", "optimized", result, optimizer.gate)
    assert "not proven" not in describe_against(
        "incumbent", "candidate", optimizer.log.attempts[0].result, optimizer.gate
    )
    assert "1.08x, not proven" in page(optimizer.log)
