import pytest

from flatstep.errors import FlatstepError
from flatstep.files.target import Target
from flatten.workers.hardware import Card, check_cards, first_label

H100 = Card("NVIDIA H100 80GB HBM3", "sm90")


@pytest.mark.parametrize(
    ("typed", "canonical", "ranks"),
    [
        ("cpu", "cpu", 1),
        ("cpu_tp1_pp1", "cpu", 1),
        ("cpu_tp2_fsdp4", "cpu_tp2_fsdp4", 8),
        ("H100-SM90_FSDP4_TP2", "h100-sm90_tp2_fsdp4", 8),
        ("mi300x-gfx942_fsdp8", "mi300x-gfx942_fsdp8", 8),
        ("h100-sm90_ep8_fsdp8", "h100-sm90_fsdp8_ep8", 8),
        ("cpu_dp3_fsdp2", "cpu_fsdp2_dp3", 6),
        ("cpu_ep2", "cpu_ep2", 2),
    ],
)
def test_a_fingerprint_has_one_spelling(typed, canonical, ranks):
    target = Target.parse(typed)
    assert (str(target), target.world_size) == (canonical, ranks)


@pytest.mark.parametrize(
    "typed", ["", "tp2", "cpu_", "cpu_tp", "cpu_tp0", "cpu_tp2_tp2", "cpu_xp2", "cpu-tp2", "../cpu"]
)
def test_a_malformed_fingerprint_is_refused(typed):
    with pytest.raises(FlatstepError, match="Malformed target"):
        Target.parse(typed)


def test_a_pipeline_is_no_axis_of_a_target():
    with pytest.raises(FlatstepError, match="schedule stays your script's"):
        Target.parse("cpu_pp2")


def test_context_parallelism_lies_between_the_data_ranks_and_tp():
    target = Target.parse("cpu_cp3_dp4_tp2")
    assert (target.world_size, list(target.mesh)) == (24, ["dp", "cp", "tp"])


def test_ep_borrows_the_data_parallel_ranks():
    assert Target.parse("cpu_tp2_fsdp4_dp3_ep2").expert_mesh == {"edp": 3, "efsdp": 2, "ep": 2, "tp": 2}
    assert Target.parse("cpu_dp4_ep2").expert_mesh == {"edp": 2, "ep": 2}
    with pytest.raises(FlatstepError, match="must divide fsdp"):
        Target.parse("cpu_fsdp2_ep4")


@pytest.mark.parametrize(
    ("card", "label", "matches"),
    [
        (H100, "h100-sm90", True),
        (H100, "h100-sm80", False),
        (Card("NVIDIA H200", "sm90"), "h20-sm90", False),
        (Card("NVIDIA A100-SXM4-80GB", "sm80"), "a100-sm80", True),
        (Card("NVIDIA GeForce RTX 4090", "sm89"), "rtx4090-sm89", True),
    ],
)
def test_a_card_matches_its_own_label_alone(card, label, matches):
    assert card.has_label(label) == matches


def test_a_target_needs_enough_of_its_cards():
    target = Target.parse("h100-sm90_tp2_fsdp4")
    assert check_cards(target, [H100] * 8, "2.13") is None
    for cards, found in (([H100] * 4, "4 x NVIDIA H100"), ([H100] * 7 + [Card("NVIDIA L4", "sm89")], "1 x NVIDIA L4")):
        with pytest.raises(FlatstepError, match=f"needs 8 x H100.*{found}.*--target cpu_tp2_fsdp4"):
            check_cards(target, cards, "2.13")


@pytest.mark.parametrize(
    ("name", "label"),
    [("NVIDIA H100 80GB HBM3", "h100-sm90"), ("NVIDIA H200", "h200-sm90"), ("NVIDIA GeForce RTX 4090", "4090-sm90")],
)
def test_a_card_has_the_label_that_is_made_for_it(monkeypatch, name, label):
    monkeypatch.setattr("flatten.workers.hardware._visible_cards", lambda: ([Card(name, "sm90")], "2.11"))
    assert first_label() == label and Card(name, "sm90").has_label(label)
