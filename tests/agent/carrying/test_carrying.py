import shutil

import pytest
import torch
from torch import nn

import flatstep
from agent import Exhausted, Optimizer
from agent.carrying.predecessors import keys_held, patches_in, predecessors
from agent.choosing import resumed_keywords
from agent.commands.display import Display
from agent.commands.report.page import page
from bench.gate import Stale
from flatten.control.baseline import flatten
from tests.agent.carrying.history import PATCHES, SLEEPS, promote_edit
from tests.agent.patches import FILE, Scripted
from tests.commands import git, snapshot

IDEAS = [idea for idea, *_ in PATCHES]
QUICK = {"rewrites": False, "promote_runs": 1}


def loop(root, budget=None, **flags):
    with Optimizer("cpu", root=root, **QUICK | flags) as optimizer:
        optimizer.run(budget)
        return optimizer.log


def held(log):
    return [(each["idea"], each["held"]) for each in log.summary()["carried"]]


def edit_model(root, old, new):
    (root / "model.py").write_text((root / "model.py").read_text().replace(old, new))


@pytest.mark.slow
def test_another_batch_size_keeps_what_holds_and_tells_the_llm_of_the_rest(project, capsys):
    before, llm = snapshot(project / "targets/cpu/optimized_models"), Scripted("no patch", "none again")
    log = loop(project, budget=1, batch_size=7, proposer=llm)
    assert snapshot(project / "targets/cpu/superseded/stack_1") == before
    assert held(log) == list(zip(IDEAS, [True, True, False], strict=True))
    text = (project / FILE).read_text()
    assert "view(-1, 5)" in text and "rows.view(-1)" in text and text.count("# MFU") == 2 and SLEEPS[2] in text
    assert len(llm.prompts) == 1, "the budget is the LLM's alone"
    left = llm.prompts[0].partition("# Patches that did not carry over")[2].partition("# This run")[0]
    assert "- spell the size out. " in left and f"+{PATCHES[2][2]}" in left and IDEAS[0] not in left

    Display(as_json=False).totals(log)
    shown = " ".join(capsys.readouterr().out.split())
    assert "2 of 3 patches carried over: held patch 1: check the rows" in shown
    assert "did not hold patch 3: spell the size out Attempt 3 ended as crash" in shown and "not six rows" in shown
    assert "Did not hold: spell the size out" in page(log)

    later = loop(project, budget=1, proposer=llm)
    assert [each.source for each in later.attempts] == ["own"], "nothing is carried over twice"
    assert "- spell the size out. " in llm.prompts[1] and f"+{PATCHES[2][2]}" not in llm.prompts[1]

    back = loop(project, batch_size=6)
    assert [each.source for each in back.attempts] == ["carried:1+2+3+all"]
    assert held(back) == [(idea, True) for idea in IDEAS], "the third comes from the older files"


@pytest.mark.slow
def test_a_deeper_and_edited_model_keeps_everything_in_one_attempt_in_a_fresh_clone(project, tmp_path, open_session):
    git(tmp_path, "clone", project, "clone")
    clone = tmp_path / "clone"
    shutil.copy(project / "model.py", clone)
    edit_model(clone, "layers=3,", "layers=5,")
    edit_model(clone, "F.gelu", "F.silu")
    log = loop(clone, budget=0)
    assert [each.promoted for each in log.attempts] == [True] and held(log) == [(idea, True) for idea in IDEAS]
    text = (clone / FILE).read_text()
    assert "range(5)" in text and "silu" in text and "gelu" not in text and "sleep" not in text
    with open_session("cpu", clone) as session:
        promoted = patches_in(session.read(session.stored.optimized))
        assert keys_held(promoted, predecessors(session)) == {(idea, 0) for idea in IDEAS}


@pytest.mark.slow
def test_carrying_goes_on_after_interruptions(project):
    with Optimizer("cpu", root=project, batch_size=7, **QUICK) as optimizer:
        assert optimizer.step().promoted
    events = optimizer.log.folder / "events.jsonl"
    kept, _, _ = events.read_text().rpartition('"event":"promoted"')
    events.write_text(kept)  # killed after the commit, and halfway through that line
    with Optimizer.resume(events.parent) as optimizer:
        optimizer.step()
    assert held(optimizer.log) == list(zip(IDEAS, [True, True, None], strict=True))
    assert held(loop(project)) == [(IDEAS[2], False)], "a new run takes what is left"
    assert (project / FILE).read_text().count("# MFU") == 2


@pytest.mark.slow
def test_after_a_restart_the_next_loop_carries_unless_it_is_told_not_to(project, open_session):
    shutil.rmtree(project / ".git")  # with no history at all, the promotions are one patch
    with open_session("cpu", project) as session:
        flatten(session, restart=True)
    with Optimizer("cpu", root=project, carry=False, **QUICK) as optimizer, pytest.raises(Exhausted):
        optimizer.step()
    assert resumed_keywords(optimizer.log, {})["carry"] is False
    with Optimizer("cpu", root=project, **QUICK) as optimizer:
        assert held(optimizer.log) == [("with 2 earlier: spell the size out", None)]


@pytest.mark.slow
def test_a_patch_that_gains_nothing_alone_comes_along_with_one_that_needs_it(project, open_session):
    with open_session("cpu", project, name="other", batch_size=9) as session:
        flatten(session)
        promote_edit(session, "prepare", SLEEPS[0], f'    rows = batch["x"].view(-1, 5)\n{SLEEPS[0]}')
        promote_edit(session, "gain", "".join(SLEEPS), "    rows.view(-1)\n")
    for path in project.glob("targets/cpu/**/stack[._]*"):
        path.unlink()
    log = loop(project, name="other", batch_size=7, min_speedup=2)
    assert [(each.source, each.promoted) for each in log.attempts] == [("carried:1", False), ("carried:1+2", True)]
    assert held(log) == [("prepare", True), ("gain", True)]


def test_files_stay_where_only_an_unfinished_edit_has_broken_them(project):
    (project / FILE).write_text((project / FILE).read_text().replace("return loss, grads", "return -loss, grads"))
    before = snapshot(project / "targets")
    with pytest.raises(Stale, match="no longer do what eager does"):
        loop(project)
    assert snapshot(project / "targets") == before


def test_a_new_name_inherits_from_the_same_model_alone(project, open_session):
    with open_session("cpu", project, name="wide", batch_size=7) as session:
        flatten(session)
        (old,) = predecessors(session)
        assert (old.origin, [patch.idea for patch in old.patches]) == ("stack", IDEAS)
        promote_edit(session, "its own way", SLEEPS[0], "")
        assert not predecessors(session)
    with open_session("cpu", project, model="model.py:odd_sizes") as session:
        flatten(session)
        assert not predecessors(session)


@pytest.mark.slow
def test_a_second_recording_inherits_from_the_first(sleeping_baselines, warm, open_session, tmp_path, monkeypatch):
    def train(rows):
        torch.manual_seed(0)
        model = flatstep.attach(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)), root=tmp_path)
        for _ in range(40):
            model(torch.randn(rows, 5)).square().mean().backward()
        return flatstep.counts(model)

    monkeypatch.setattr("tests.agent.carrying.history.STEP", "def forward(weights, batch):\n")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        train(6)
        with open_session("cpu", tmp_path) as session:
            flatten(session)
            promote_edit(session, "stay awake", "".join(SLEEPS), '    batch["0"].view(-1, 5)\n')
        with pytest.warns(match="run eagerly"):
            train(7)
        log = loop(tmp_path, name="sequential_2")
        assert held(log) == [("stay awake", True)] and log.carrying.patches[0].origin == "sequential"
        assert train(7).flat == 40
    finally:
        torch.set_num_threads(threads)
