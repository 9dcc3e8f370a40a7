"""The model-written patches of a stored run, as a later workload finds them."""

from agent.attempts.history import before_and_after
from agent.carrying.predecessors import predecessors
from agent.log.run_log import RunLog
from flatten.control.baseline import flatten
from tests.agent.carrying.example_project import EXAMPLE, example_project


def test_the_run_gives_back_the_patches_that_a_squashed_history_has_lost(open_session, tmp_path):
    log = RunLog.open(EXAMPLE)
    with open_session("cpu", example_project(tmp_path), name="short", seq_len=8) as session:
        flatten(session)
        (old,) = predecessors(session)
    assert [patch.idea for patch in old.patches] == [attempt.idea for attempt in log.attempts[2:]]
    expected = [text.replace("llama3_tiny_kit", "short_kit") for text in before_and_after(log, 5)]
    assert [old.patches[2].before, old.patches[2].after] == expected
    assert all(patch.follows_rewrites for patch in old.patches)
