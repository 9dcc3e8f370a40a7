import random

import pytest

from agent.proposers.built_in import run_rewrite
from agent.rewrites import NotApplicable
from bench.gate import open_gate
from bench.options import GateOptions
from bench.result import BYTE_EQUAL
from flatstep.files.rank_files import split_header
from tests.commands import workload

OPTIONS = GateOptions(promote_runs=1, min_speedup=50)


def rewritten(session, files, name, **arguments):
    return files.carry_over(split_header(run_rewrite(session, files, name, arguments))[1])


@pytest.mark.parametrize(
    ("seed", "target", "flags"),
    [
        pytest.param(0, "cpu_fsdp2", {"model": workload("odd_sizes")}, marks=pytest.mark.slow),
        pytest.param(2, "cpu_fsdp2", {"seq_len": 8, "dtype": "bf16", "ac": "full"}, marks=pytest.mark.exhaustive),
        (3, "cpu_dp2", {"model": workload("stack")}),
        pytest.param(4, "cpu_fsdp2_ep2", {"model": "moe_tiny", "seq_len": 8}, marks=pytest.mark.slow),
    ],
)
def test_buckets_of_any_size_and_overlap_keep_the_bits(open_session, tmp_path, seed, target, flags):
    chance = random.Random(seed)
    with open_session(target, tmp_path, **flags) as session:
        gate = open_gate(session, OPTIONS)
        baseline = files = session.read(session.stored.optimized)
        for name in chance.sample(["bucket_gathers", "bucket_reductions"], seed % 3):
            files = rewritten(session, files, name, most_elements=chance.randrange(100_000, 150_000))
        files = rewritten(session, files, "overlap_collectives")
        assert "async_op=True" in files.text
        assert gate.judge(baseline, files).verdict in BYTE_EQUAL
        with pytest.raises(NotApplicable, match="no longer as they were flattened"):
            rewritten(session, files, "overlap_collectives")


@pytest.mark.slow
def test_beyond_two_ranks_only_repacked_reductions_change_the_bits(open_session, tmp_path):
    with open_session("cpu_fsdp3", tmp_path, model=workload("odd_sizes")) as session:
        gate = open_gate(session, OPTIONS)
        baseline = session.read(session.stored.optimized)
        assert gate.judge(baseline, rewritten(session, baseline, "bucket_reductions")).verdict == "mismatch"
        two_at_a_time = rewritten(session, baseline, "bucket_gathers", most_elements=16_000)
        gate.measure(rewritten(session, two_at_a_time, "overlap_collectives"))  # raises unless they equal eager
