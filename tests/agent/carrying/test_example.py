"""The model-written patches of `runs/example`, carried to other settings."""

import pytest

from agent import Optimizer
from agent.carrying.predecessors import predecessors
from agent.history import before_and_after
from agent.run_log import RunLog
from bench.gate import Gate
from bench.result import BYTE_EQUAL
from flatten.control.baseline import flatten
from flatten.kit.library import cpu_info, find_compiler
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


@pytest.mark.slow
@pytest.mark.skipif(not find_compiler() or "avx2" not in cpu_info("flags").split(), reason="its kernels need AVX2")
def test_its_whole_step_in_cpp_is_byte_equal_at_another_batch_size_and_length(warm, tmp_path, monkeypatch):
    """How fast the kernels are depends on the CPU, so here every byte-equal candidate counts as faster."""
    judge = Gate.judge

    def generous(*given):
        result = judge(*given)
        return result.model_copy(update={"verdict": "faster"}) if result.verdict in BYTE_EQUAL else result

    monkeypatch.setattr(Gate, "judge", generous)
    options = {"llm": "none", "promote_runs": 1, "min_speedup": 50, "setup_timeout": 300}
    with Optimizer("cpu", root=example_project(tmp_path), batch_size=3, seq_len=32, **options) as optimizer:
        while not optimizer.log.carried:
            optimizer.step()
    assert optimizer.log.carried[1].held, optimizer.log.carried[1].reason
    assert "whole_forward" in (tmp_path / "targets/cpu/optimized_models/llama3_tiny_rank0.py").read_text()
