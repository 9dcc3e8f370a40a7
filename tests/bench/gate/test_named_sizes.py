"""Sizes that a build function or a flag declares: in the gate, in the prompt and under `load_step`."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import flatstep
from agent.llm.templates import Templates
from bench.gate import open_gate
from bench.options import GateOptions
from bench.result import BYTE_EQUAL
from flatten.control.baseline import flatten
from tests import sized_models
from tests.candidates import wrapped
from tests.commands import python

pytestmark = pytest.mark.slow

MODELS = Path(sized_models.__file__)


@pytest.fixture(scope="module")
def opened(open_session, tmp_path_factory):
    with open_session("cpu", tmp_path_factory.mktemp("declared"), model=f"{MODELS}:build") as session:
        yield session, open_gate(session, GateOptions(promote_runs=1))


def judged(opened, body, setup=""):
    session, gate = opened
    files = session.read(session.stored.optimized)
    return gate.judge(files, files.carry_over(wrapped(files.sources[0], f'B, T = batch["0"].shape\n{body}', setup)))


def shown(opened):
    sizes = opened[1].manifest.sizes
    return [tuple(point.values()) for point in (*sizes.mix, *sizes.corners)]


@pytest.mark.parametrize(
    ("condition", "named"),
    [
        ("B * T == 4", "B=1, T=4"),
        ("B * T == 240", "B=6, T=40"),
        ("B % 2 and T % 2 and B > 1", r"B=[35], T=\d*[13579]\."),
        ("(B, T) not in SHOWN", r"The call has B=\d, T=\d+"),
        ('batch["1"].all() and T == 4', "T=4. It takes the second variant"),
    ],
)
def test_a_candidate_that_is_wrong_at_some_sizes_is_rejected(opened, condition, named):
    result = judged(
        opened, f"loss, grads = plain()\nreturn loss + bool({condition}), grads", f"SHOWN = {shown(opened)}"
    )
    assert result.verdict == "mismatch" and re.search(named, result.feedback), result.feedback


def test_memory_that_is_kept_for_each_size_is_over_the_budget(opened):
    result = judged(opened, "kept.setdefault((B, T), torch.ones(8 << 20))\nreturn plain()", "kept = {}")
    assert result.verdict == "over_memory"


def test_the_timing_takes_the_mix_and_the_step_time_is_of_the_typical_size(opened):
    result = judged(opened, "time.sleep(0.03 * ((B, T) != (3, 20)))\nreturn plain()", "import time")
    assert result.verdict in BYTE_EQUAL and result.speedup < 0.5 and result.step_time_ms < 30


def test_the_prompt_states_the_sizes(opened):
    session, gate = opened
    text = Templates(None).render("sizes.md.jinja", manifest=gate.manifest, stored=session.stored)
    assert "B=1..6,T=4..40" in text and "(3, 20)" in text and "when `1` has no padding" in text


def trained(step_of, workload, batches):
    torch.manual_seed(0)
    step = step_of(workload)
    losses = [step(batch) for batch in batches]
    return [*losses, *(param.grad for param in workload.model.parameters()), torch.get_rng_state()]


def eagerly(workload):
    def step(batch):
        (loss := workload.loss(workload.model, batch)).backward()
        return loss.detach()

    return step


def assert_as_eager(root, batches):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    ways = (eagerly, lambda workload: flatstep.load_step("cpu", workload.model, root=root))
    expected, found = (trained(way, flatstep.load_workload("cpu", root=root), batches) for way in ways)
    torch.set_num_threads(threads)
    assert all(map(torch.equal, expected, found))


@pytest.mark.filterwarnings("error::UserWarning")
def test_load_step_serves_every_size(opened):
    batches = [sized_models.masked_batch(1 + length % 6, length, length % 3 > 0) for length in range(4, 41)]
    assert_as_eager(opened[0].stored.root, batches)


def test_load_step_runs_a_size_that_differs_or_is_out_of_range_eagerly(opened, tmp_path):
    shutil.copytree(opened[0].stored.root, root := tmp_path / "root")
    file = root / "targets/cpu/optimized_models/sized_models_rank0.py"
    file.write_text(wrapped(file.read_text(), 'loss, grads = plain()\nreturn loss + (len(batch["0"]) == 2), grads'))
    with pytest.warns(UserWarning) as warned:
        assert_as_eager(root, [sized_models.masked_batch(rows, 9) for rows in (3, 2, 4, 2, 7, 3)])
    assert [str(each.message)[:40] for each in warned] == [
        "At B=2, T=9, a check found that the file",
        "The step was flattened for B=1..6,T=4..4",
    ]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ({"model": f"{MODELS}:by_keyword"}, [{"N": 3}, {"N": 30}, {"N": 11}]),
        ({"sizes": "seq_len=8..64:8"}, [{"T": 8}, {"T": 40}]),
    ],
)
def test_a_keyword_or_a_flag_declares_a_size(open_session, tmp_path, flags, sizes):
    with open_session("cpu", tmp_path, **flags) as session:
        flatten(session)
    workload = flatstep.load_workload("cpu", root=tmp_path)
    assert_as_eager(tmp_path, [workload.batch(torch.Generator(), **each) for each in sizes])


def test_a_size_that_the_batch_lacks_is_refused(open_session, tmp_path):
    refusal = pytest.raises(flatstep.FlatstepError, match=r"no size H.*batch\(generator, H=8\)")
    with open_session("cpu", tmp_path, model=f"{MODELS}:build", sizes="H=2..9") as session, refusal:
        flatten(session)


@pytest.mark.parametrize("target", ["cpu_fsdp2", pytest.param("cpu_tp2", marks=pytest.mark.exhaustive)])
def test_several_ranks(open_session, tmp_path, target):
    with open_session(target, tmp_path, sizes="B=1..4,T=8..64:2") as session:
        gate = open_gate(session, GateOptions(promote_runs=1))  # raises unless the files equal eager
    assert str(gate.manifest.sizes) == "B=1..4,T=8..64:2"


def test_a_size_that_differs_on_one_rank_ends_no_training(open_session, tmp_path):
    with open_session("cpu_fsdp2", tmp_path, model=f"{MODELS}:odd_at_27") as session:
        flatten(session)
    assert python(Path(__file__).with_name("ranks_at_other_sizes.py"), ranks=2, cwd=tmp_path).count("passed") == 2
