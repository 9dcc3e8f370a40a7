"""Quick trials in the loop, with a real gate."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from agent import Optimizer
from agent.commands.report.page import page
from agent.log.run_log import RunLog
from tests.agent.patches import FILE, RIGHT, WRONG, Scripted
from tests.commands import call
from tests.llm_server import Together, prompt_of, scripted_server

MILLION = 1_000_000


def trial(reply):
    return reply.replace("Idea:", "Trial:")


def snippet(code):
    return f"Trial: a look\n```snippet\n{code}\n```\n"


@pytest.fixture(scope="module")
def tried(template, pools, tmp_path_factory):
    """A run whose one attempt hands in the last of its three trials."""
    root = shutil.copytree(template, tmp_path_factory.mktemp("tried") / "root")
    look = snippet('print("tensors:", len(values("blocks_forward", 2)) > 3, len(weights) > 1, ms(len, batch) < 1)')
    script = [look, trial(WRONG), trial(RIGHT), "Idea: stop sleeping\nBASE: T3\n"]
    with scripted_server(*script) as (address, requests), pools.lent():
        flags = {"llm": "openai:m", "base_url": address, "price": (0, MILLION), "promote_runs": 1, "trials": 3}
        with Optimizer("cpu", root=root, rewrites=False, **flags) as optimizer:
            optimizer.run(budget=1)
    return SimpleNamespace(root=root, log=optimizer.log, prompts=list(map(prompt_of, requests)))


def test_trials_are_no_attempts_and_are_paid_for(tried):
    summary = RunLog.open(tried.log.folder).summary()
    assert [each["verdict"] for each in summary["trials"]] == ["ran", "mismatch", "equal"]
    assert summary["trials"][2]["speedup"] > 1 and summary["usage"]["cost"] == 28
    (attempt,) = tried.log.attempts
    assert attempt.promoted and attempt.digest == tried.log.trials[2].digest
    assert "time.sleep" not in (tried.root / FILE).read_text()


def test_the_next_prompt_has_the_outcome(tried):
    first, second, third, last = tried.prompts
    assert "of which 3 are left" in first and "No trial is left" in last
    assert "tensors: True True True" in second and "tensors: True" not in first
    assert "results differ" in third and "+    return -loss, grads" in third
    assert "Equal in one call" in last and "blocks_backward, " in last.partition("Trial T3")[2]
    assert "tensors: True True True" in page(tried.log)


def test_a_replay_makes_the_trials_again(tried, warm, tmp_path):
    process = call("flatstep", "replay", tried.log.folder, "--json", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout)["trials"]
    assert [each["verdict"] for each in found] == ["ran", "mismatch", "equal"]
    assert found[0]["output"] == found[0]["logged"]["output"]


def test_a_resume_makes_a_trial_that_was_cut_short_without_asking_again(root, scripted_gate, monkeypatch):
    (root / "model.py").write_text(f"open('asked', 'a').write('x'); print({snippet('print(6 * 7)')!r})")
    monkeypatch.chdir(root)
    with Optimizer("cpu", llm=f"command:{sys.executable} model.py", rewrites=False) as optimizer:
        optimizer.gate.try_out = lambda *_: sys.exit()
        with pytest.raises(SystemExit):
            optimizer.step()
    with Optimizer.resume(optimizer.log.folder, llm="none") as resumed:
        assert resumed.run() == []
    assert [each.result.output for each in resumed.log.trials] == ["42"] and (root / "asked").read_text() == "x"


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_trial_beyond_the_limit_is_an_attempt(root, scripted_gate, allowed):
    proposer = Scripted(*[snippet("x = 1")] * (allowed + 1), trial(WRONG))
    with Optimizer("cpu", root=root, proposer=proposer, rewrites=False, trials=allowed) as optimizer:
        assert optimizer.step().verdict == "bad_reply"
    assert len(optimizer.log.trials) == allowed
    assert ("# Trials" in proposer.prompts[0], "cannot run anything" in proposer.prompts[0]) == (allowed, not allowed)


def test_requests_that_go_out_together_share_the_trials(root, scripted_gate):
    with scripted_server(Together(*["Trial: nothing"] * 3), *["nothing"] * 3) as (address, requests):
        flags = {"llm": "openai:m", "base_url": address, "replies": 3, "trials": 1}
        with Optimizer("cpu", root=root, rewrites=False, **flags) as optimizer:
            assert len(optimizer.run(budget=3)) == 3
    assert sum("Now ask for a trial" in prompt_of(each) for each in requests[:3]) == len(optimizer.log.trials) == 1


def test_trials_count_towards_the_cost(root, scripted_gate):
    with scripted_server(*["Trial: nothing"] * 5) as (address, requests):
        flags = {"llm": "openai:m", "base_url": address, "price": (0, MILLION), "trials": 5}
        with Optimizer("cpu", root=root, rewrites=False, **flags) as optimizer:
            assert optimizer.run(max_cost=15) == []
    assert len(requests) == 2 and [each.result.verdict for each in optimizer.log.trials] == ["bad_reply"] * 2
