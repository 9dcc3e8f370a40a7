"""Collectives beside compute, on gloo, and the gate's check of their waits."""

import re

import pytest

from agent.proposers.built_in import run_rewrite
from agent.rewrites import NotApplicable
from bench.gate.waits import may_overlap, require_waits
from bench.result import BYTE_EQUAL
from bench.side import Allowance
from flatstep.files.rank_files import split_header
from tests.bench.judging import Judge, rejects
from tests.candidates import wrapped
from tests.commands import PROJECT
from tests.missing_waits import quoted_lines, without_each_wait


@pytest.fixture
def on_tp(judges):
    return judges("cpu_tp2")


def rewritten(judge, name, source=None):
    files = judge.files.carry_over(source) if source else judge.files
    return split_header(run_rewrite(judge.session, files, name, {}))[1]


def collectives(source):
    return re.findall(r"= (c10d\.(?!wait).*?\))", source)


def require_each_wait(judge, source):
    mutants = dict(without_each_wait(source))
    assert len(mutants) >= 2
    for mutant in mutants.values():
        result = judge.source_of(mutant)
        rejects(result, "mismatch", "(the step reads memory that|did not wait for) a collective")
        _, started = quoted_lines(result.feedback)
        assert re.search(r"= (c10d|dist)\.", started), result.feedback


def test_weight_gradients_run_beside_tps_collectives_and_each_wait_is_needed(on_tp):
    source = rewritten(on_tp, "delay_waits")
    before, after = (" ".join(re.findall(r"= \w+\.(all_reduce|mm|wait_tensor)\.", x)) for x in (on_tp.source, source))
    assert "all_reduce mm" not in before and "all_reduce mm mm wait_tensor" in after
    assert collectives(source) == collectives(on_tp.source)
    assert may_overlap(source) and not may_overlap(on_tp.source)
    assert on_tp.source_of(source).verdict in BYTE_EQUAL
    require_each_wait(on_tp, source)
    with pytest.raises(NotApplicable, match="nothing to change"):
        rewritten(on_tp, "delay_waits", source)


def test_each_wait_of_fsdps_overlap_is_needed(judges):
    judge = judges("cpu_fsdp2")
    assert not may_overlap(judge.source)
    require_each_wait(judge, rewritten(judge, "overlap_collectives"))


@pytest.mark.exhaustive
def test_the_experts_gradients_run_beside_eps_exchange(open_session, tmp_path):
    with open_session("cpu_fsdp2_ep2", tmp_path, model="moe_tiny", seq_len=8) as session:
        judge = Judge(session)
        source = rewritten(judge, "delay_waits")
        assert collectives(source) == collectives(judge.source) and not may_overlap(judge.source)
        assert judge.source_of(source).verdict in BYTE_EQUAL


SETUP = "import torch.distributed as dist"
START = "x, y = torch.ones(4), torch.ones(8)\nwork = dist.all_gather(list(y.chunk(2)), x, async_op=True)\n"
END = "\nwork.wait()\nreturn plain()"
# None of these changes a result, so no luck of timing could show them.
WRONG = {
    "a read of the output": ("y.sum()", "reads memory that a collective may still be writing"),
    "a write to the input": ("x.zero_()", "writes memory that a collective may still be reading"),
    "a second collective": ("dist.all_reduce(y)", "a collective writes memory that a collective"),
    "a resized storage": ("x.untyped_storage().resize_(0)", "frees memory that a collective may still use"),
    "on one rank only": ("if RANK: y.sum()", "rank1.py"),
}


@pytest.mark.parametrize("name", WRONG)
def test_touching_a_collectives_buffer_before_its_wait_is_rejected(on_tp, name):
    touch, words = WRONG[name]
    result = on_tp(START + touch + END, SETUP)
    rejects(result, "mismatch", words)
    first, second = quoted_lines(result.feedback)
    assert first == touch and "dist.all_gather" in second


def test_what_may_go_on_beside_a_collective_passes(on_tp):
    beside = """x.sum(), y.view(2, 4), torch.zeros_like(y)
z = torch.ones(2, 3)
works = [dist.isend(z[0], 1 - RANK), dist.irecv(z[1], 1 - RANK)]
lazy = functional.all_reduce(x, "sum", groups["tp"])
del x
[each.wait() for each in works], lazy + z.sum()"""
    setup = f"{SETUP}\nimport torch.distributed._functional_collectives as functional"
    files = on_tp.files.carry_over(wrapped(on_tp.source, START + beside + END, setup))
    require_waits(on_tp.session, files, Allowance(), None)


def test_a_crash_gets_its_usual_feedback(on_tp):
    rejects(on_tp(START + "1 / 0" + END, SETUP), "crash", r"^Rank \d raised ZeroDivisionError")


def test_files_that_overlap_nothing_are_not_run_for_the_check():
    example = PROJECT / "tests/released/runs/tiny"
    assert not may_overlap((example / "baseline/optimized_models/llama3_tiny_rank0.py").read_text())
    for line in ("torch.cuda.Stream()", "dist.all_reduce(x, async_op=True)", "group.allreduce([x]).wait()"):
        assert may_overlap(line)
