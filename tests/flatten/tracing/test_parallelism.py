"""The reference is eager `fully_shard` and DTensor themselves."""

import pytest

from flatstep.errors import FlatstepError
from flatstep.files.rank_files import CONSTANTS_END
from flatten.control.baseline import flatten
from tests.commands import workload

INSPECTOR = "tests.jobs:Inspector"


@pytest.mark.parametrize(
    "target",
    [
        "cpu_fsdp3",
        pytest.param("cpu_fsdp4", marks=pytest.mark.exhaustive),
        pytest.param("cpu_fsdp2_dp2", marks=pytest.mark.slow),
    ],
)
def test_fsdp_packs_as_fully_shard_does_where_the_packing_shows(flattened, target):
    source = flattened(target, workload("odd_sizes")).sources[0]
    assert source.count("unshard(layer, ") == 2, "each layer is gathered in forward, and again in backward"
    assert ('groups["dp"]' in source) == ("_dp" in target)


@pytest.mark.parametrize("target", ["cpu_dp3", pytest.param("cpu_dp4", marks=pytest.mark.slow)])
def test_replicas_gather_nothing_and_reduce_block_by_block(flattened, target):
    source = flattened(target, workload("odd_sizes")).sources[0]
    assert "unshard" not in source and "reduce_grads(layer, " in source


def test_embeddings_beside_the_layers_are_no_blocks(flattened):
    source = flattened("cpu_fsdp2", workload("tied_gpt")).sources[0]
    assert 'UNITS |= {f"parts.h.{i}.": H_SHAPES for i in range(2)}' in source and source.count("UNITS |=") == 1


@pytest.mark.parametrize(
    ("target", "model"),
    [("cpu_fsdp3", "llama3_tiny"), pytest.param("cpu_fsdp2_ep2", "moe_tiny", marks=pytest.mark.exhaustive)],
)
def test_fsdp_with_mixed_precision_and_checkpointing(flattened, target, model):
    source = flattened(target, model, seq_len=8, dtype="bf16", mixed_precision=True, ac="full").sources[0]
    assert ".to(torch.bfloat16)" in source and "dtype=torch.float32)" in source


@pytest.mark.slow
def test_mixed_precision_with_a_gradient_that_tp_sums(flattened):
    source = flattened("cpu_tp2_fsdp2", workload("normed_heads"), dtype="bf16", mixed_precision=True).sources[0]
    assert ".to(torch.bfloat16)" in source


@pytest.mark.parametrize("target", ["cpu_tp2", "cpu_tp2_fsdp2", pytest.param("cpu_tp2_dp2", marks=pytest.mark.slow)])
def test_ranks_differ_in_their_constants_alone(flattened, target):
    sources = flattened(target, "llama3_tiny", seq_len=8).sources
    heads, bodies = zip(*(source.split(CONSTANTS_END) for source in sources), strict=True)
    assert len(set(bodies)) == 1 and len(set(heads)) == len(sources)
    assert " = 256\n" in heads[1], "rank 1 has the second half of the vocabulary"
    assert 'groups["tp"]' in bodies[0]


@pytest.mark.parametrize("target", ["cpu_tp2", "cpu_tp3"])
def test_tp_with_shards_of_uneven_size_keeps_a_tied_weight_tied(flattened, target):
    source = flattened(target, workload("uneven_vocabulary")).sources[0]
    assert "constant_pad_nd" in source and '"3.weight"' not in source
    assert " if RANK in [" in source or "_PAD = [0, 0]" in source, "rank 0 skips the padding, or pads by nothing"


def test_the_ops_by_which_dtensor_learns_shapes_and_placements_stay_out_of_the_file(flattened):
    source = flattened("cpu_tp2", workload("no_sharding_rule")).sources[0]
    assert source.count("aten.softplus.default(") == 1
    assert '"meta"' not in source and "aten.empty" not in source


@pytest.mark.parametrize(
    "target",
    [
        "cpu_ep2",
        pytest.param("cpu_fsdp4_ep2", marks=pytest.mark.slow),
        pytest.param("cpu_dp4_ep2", marks=pytest.mark.exhaustive),
    ],
)
def test_ep_sends_rows_in_numbers_that_depend_on_the_data(flattened, target):
    source = flattened(target, "moe_tiny", seq_len=8).sources[0]
    assert source.count("def layers_") == 2 and "expect(" not in source
    assert "c10d.all_to_all_single" in source and "f32[?, 64]" in source


def test_ep_must_divide_the_experts(flattened):
    for target, model in (("cpu_ep3", "moe_tiny"), ("cpu_ep2", "llama3_tiny")):
        with pytest.raises(FlatstepError, match="needs a multiple of"):
            flattened(target, model)


def test_every_layout_computes_the_gradients_of_one_rank(open_session, tmp_path):
    """Equal bits cannot show this: eager and the trace would be wrong alike."""

    def norms(target):
        with (
            open_session(target, tmp_path, model="moe_tiny", seq_len=8) as session,
            session.start_rank(INSPECTOR, trusted=True) as team,
        ):
            return team.call("gradient_norms", batches=4)[0]

    expected = norms("cpu")
    for target in ("cpu_ep2", "cpu_fsdp4_ep2", "cpu_dp4_ep2", "cpu_fsdp2_dp2_ep2", "cpu_tp2_ep2"):
        assert norms(target) == pytest.approx(expected, rel=1e-3), target


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"seq_len": 8}, {"seq_len": 64, "ac": "full"}])
def test_peak_memory_is_within_a_tenth_of_fully_shards(open_session, tmp_path, flags):
    with open_session("cpu_fsdp2", tmp_path, model="llama3_debug", **flags) as session:
        flatten(session)
        with session.start_rank(INSPECTOR, trusted=True) as eager, session.start_rank(INSPECTOR, trusted=True) as flat:
            flat.call("rank.load", folder=str(session.stored.flattened), name="llama3_debug")
            assert max(flat.call("allocated_peak")) <= 1.1 * max(eager.call("allocated_peak"))
