"""The gate holds a file that leaves rows out to eager's bits in both kinds of call."""

import re

import pytest
import torch

import flatstep
from flatten.control.baseline import flatten
from tests.bench.judging import OPTIONS, Judge, rejects
from tests.row_models import Transformer, batch, with_rows_skipped

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def judge(open_session, tmp_path_factory):
    root, threads = tmp_path_factory.mktemp("rows"), torch.get_num_threads()
    torch.set_num_threads(1)
    model = flatstep.attach(Transformer(), root=root)
    for _ in range(4):
        model(*batch())["loss"].backward()
    torch.set_num_threads(threads)
    with open_session("cpu", root) as session:
        flatten(session)
        judge = Judge(session, OPTIONS.updated(min_speedup=50))
        judge.skipping = with_rows_skipped(session, judge.files).sources[0]
        yield judge


def test_the_rewrite_passes_every_rare_input(judge):
    result = judge.source_of(judge.skipping)
    assert result.verdict in ("slower", "inconclusive"), result.feedback
    assert {"holes", "one-kept", "all-ignored", "infinite", "vast-scale", "tiny"} <= set(judge.gate.survey.stresses)


FAULTS = {
    "it gives made-up rows as an output": (r"rows\.if_whole\((\w+)\)", r"\1", "output logits"),
    "it leaves an output out of every call": (r"rows\.if_whole\(\w+\)", "None", "output logits.*missing"),
    "its outputs are wrong in full": (r"rows\.if_whole\((\w+)\)", r"rows.if_whole(\1 * 2)", "output logits"),
    "it forgets the keys": (r"    rows\.attend\(.*\n", "", "differ"),
    "it leaves out the loss": (r'(outputs\["loss"\] = )(\w+)', r"\1rows.if_whole(\2)", None),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_way_of_leaving_rows_out_is_rejected(judge, name):
    pattern, replacement, feedback = FAULTS[name]
    source, count = re.subn(pattern, replacement, judge.skipping)
    assert count
    rejects(judge.source_of(source), "mismatch" if feedback else "crash", feedback or "NoneType")


def test_an_output_that_only_the_incumbent_leaves_out_is_not_taken_on_trust(judge):
    incumbent = judge.files.carry_over(judge.skipping)
    candidate = incumbent.carry_over(re.sub(r"rows\.if_whole\((\w+)\)", r"\1", judge.skipping))
    rejects(judge.gate.judge(incumbent, candidate), "mismatch", "must be None here too")
