"""One recorded file serves a script whose batches change in size."""

import math
import shutil

import pytest
import torch

import flatstep
from flatstep.files.manifest import Manifest
from flatstep.training.attaching.binding import Binding
from flatten.control.size_proof import check_sizes_ahead
from tests.sized_models import (
    POSITIONS,
    Counting,
    Masked,
    Patches,
    Recurrent,
    Strided,
    TrueIsPadding,
    masked_batch,
    masked_loss,
)

pytestmark = pytest.mark.slow

RECORDED = [(3, 12), (3, 17), (3, 9), (3, 14), (3, 12), (3, 20), (3, 11), (3, 16), (3, 13), (2, 10)]


def training(sizes, calls=None):
    """`calls` gets the length of each call that runs the model's own Python."""

    def train(prepare):
        model = prepare(Masked())
        optimizer = torch.optim.AdamW(model.parameters())
        for size in sizes:
            with torch.profiler.profile() if calls is not None else torch.enable_grad() as profile:
                masked_loss(model, masked_batch(*size)).backward()
            if calls is not None and any(event.name == "aten::linear" for event in profile.events()):
                calls.append(size[1])
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer.state_dict()["state"]

    return train


@pytest.fixture(scope="module")
def made(outcome, optimize, tmp_path_factory):
    root, threads = tmp_path_factory.mktemp("sized"), torch.get_num_threads()
    torch.set_num_threads(1)
    outcome(training(RECORDED), root)
    torch.set_num_threads(threads)
    optimize(root, rewrite=True)
    return root


@pytest.fixture
def root(made, tmp_path):
    """A copy whose file no other test has checked sizes of."""
    shutil.copytree(made, tmp_path / "root")
    file = rank_file(tmp_path / "root")
    file.write_text(f"{file.read_text()}# {tmp_path}\n")
    return tmp_path / "root"


def rank_file(root):
    return root / "targets/cpu/optimized_models/masked_rank0.py"


def test_the_recording_finds_the_sizes_and_flattening_where_they_end(made):
    sizes = Manifest.read(rank_file(made).with_name("masked_manifest.json")).sizes
    assert str(sizes) == f"B=1..6,T=4..{POSITIONS}" and sizes.mask == ("1", 1)
    assert {tuple(point.values()) for point in sizes.mix} <= set(RECORDED)
    source = rank_file(made).read_text()
    assert "long B, long T" in source and "for i in range(2)" in source


def test_every_size_and_both_variants_have_eagers_bits(outcome, root):
    sizes = [(1 + length % 6, length, length % 3 > 0) for length in range(4, POSITIONS + 1)]
    found, counts = outcome(training(sizes), root)
    assert found == outcome(training(sizes))[0] and (counts.flat, counts.eager) == (len(sizes), 0)


def test_a_size_is_checked_once_and_that_is_remembered(outcome, root):
    sizes, first, second = [(2, 5)] * 8 + [(2, 7), (2, 7), (2, 7, False), (2, 7, False), (2, 9)], [], []
    for calls in (first, second):
        assert outcome(training(sizes, calls), root)[1].flat == len(sizes)
    assert first == [5, 5, 5, 5, 7, 7, 9] and second == [5, 5, 5, 5]


def test_sizes_that_were_checked_ahead_need_no_check(outcome, open_session, root, monkeypatch):
    monkeypatch.setattr("flatten.control.size_proof._SECONDS_FOR_OTHERS", 1000)
    with open_session("cpu", root) as session:
        check_sizes_ahead(session)
    outcome(training([(3, 12)] * 8 + [(2, 10), (3, 47), (5, 33)], calls := []), root)
    assert calls == [12, 12, 12, 12, 33]


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_a_size_that_differs_stays_eager_and_the_others_go_on(outcome, root, half):
    spoilt = {"forward": "results[0]['output']", "backward": "results['head.bias']"}[half]
    file = rank_file(root)
    file.write_text(
        f"{file.read_text()}\nright = {half}\n\n\ndef {half}(weights, batch, *rest):\n"
        f"    results = right(weights, batch, *rest)\n    {spoilt}.add_(batch['0'].shape[1] == 7)\n    return results\n"
    )
    sizes = [(2, 5), (2, 7), (2, 9), (2, 7), (2, 5)]
    for checked in ([5, 7, 9, 7, 5], [5, 7, 9, 7]):
        with pytest.warns(UserWarning, match="At B=2, T=7, a check found that the file differs from eager in"):
            found, counts = outcome(training(sizes, calls := []), root)
        assert found == outcome(training(sizes))[0] and (counts.flat, counts.eager) == (3, 2)
        assert calls[:4] == checked[:4]


def test_a_size_outside_the_ranges_is_never_padded(outcome, root):
    sizes = [(3, 12), (7, 12), (3, 3), (3, 12)]
    with pytest.warns(UserWarning, match=r"has B=7, T=12, and masked serves B=1\.\.6.*FLATSTEP=record"):
        found, counts = outcome(training(sizes), root)
    assert found == outcome(training(sizes))[0] and (counts.flat, counts.eager) == (2, 2)


def test_a_check_of_other_code_does_not_count(outcome, root, monkeypatch):
    sizes = [(2, 5)] * 4 + [(2, 30)]
    outcome(training(sizes), root)

    def forward(self, tokens, mask, original=Masked.forward):
        return original(self, tokens, mask) * 2 if tokens.shape[1] > 20 else original(self, tokens, mask)

    monkeypatch.setattr(Masked, "forward", forward)
    with pytest.warns(UserWarning, match="calls Tensor.mul"):
        assert outcome(training(sizes), root)[0] == outcome(training(sizes))[0]


def signals(kind, lengths):
    def train(prepare):
        model = prepare(kind())
        for length in lengths:
            model(torch.randn(2, 3, length)).square().mean().backward()
        return (model,)

    return train


@pytest.mark.parametrize(
    ("kind", "recorded", "later"),
    [(Strided, [40, 33, 47, 38, 51, 26, 45, 52], range(20, 60)), (Patches, [8, 16, 24, 12], range(4, 40, 4))],
)
def test_strides_and_patches(outcome, optimize, tmp_path, kind, recorded, later):
    outcome(signals(kind, recorded), tmp_path)
    optimize(tmp_path, say=print)
    found, counts = outcome(signals(kind, later), tmp_path)
    assert found == outcome(signals(kind, later))[0] and (counts.flat, counts.eager) == (len(later), 0)


def test_a_model_whose_ops_change_with_the_size_is_served_at_its_commonest(outcome, optimize, tmp_path):
    lengths, said = [5, 3, 5, 4, 5, 6], []
    outcome(signals(Recurrent, lengths), tmp_path)
    optimize(tmp_path, say=said.append)
    assert "serve only T=5" in said[-1] and "sized_models.py" in said[-1] and "runs other ops" in said[-1]
    with pytest.warns(UserWarning, match="The argument `0` is"):
        found, counts = outcome(signals(Recurrent, lengths), tmp_path)
    assert found == outcome(signals(Recurrent, lengths))[0] and (counts.flat, counts.eager) == (3, 3)


def test_a_range_for_a_size_that_did_not_change_is_refused(optimize, root):
    with pytest.raises(flatstep.FlatstepError, match="S is not a size of this recording, in which only B and T"):
        optimize(root, sizes="S=1..9", name="other")


def test_a_number_among_the_outputs_never_goes_stale(outcome, optimize, tmp_path):
    def train(prepare):
        model = prepare(Counting())
        for rows in [8] * 5 + [3, 8]:
            outputs = model(torch.randn(rows, 3))
            (outputs["sum"] / outputs["count"]).backward()
        return (model,)

    outcome(train, tmp_path)
    optimize(tmp_path, say=(said := []).append)
    assert "`count` is no tensor, and changes with the sizes" in said[-1]
    with pytest.warns(UserWarning, match="The argument `0` is"):
        found, counts = outcome(train, tmp_path)
    assert found == outcome(train)[0] and (counts.flat, counts.eager) == (6, 1)


def test_a_mask_in_which_true_is_padding(three_commands):
    def train(prepare):
        model = prepare(TrueIsPadding())
        for length, padded in [(5, 2), (9, 1), (7, 3), (6, 2), (8, 0), (5, 0)]:
            model(torch.randn(2, length, 3), (torch.arange(length) < padded).repeat(2, 1)).square().sum().backward()
        return (model,)

    assert three_commands(train).flat == 6


def test_a_check_on_gradients_that_overflow_does_not_count(root):
    model, calls = flatstep.attach(Masked(), root=root), []
    for length, scale in [(5, 1)] * 8 + [(7, math.inf), (7, 0), (7, 1), (7, 1)]:
        with torch.profiler.profile() as profile:
            (masked_loss(model, masked_batch(2, length)) * scale).backward()
        calls.append(any(event.name == "aten::linear" for event in profile.events()))
    assert calls[8:] == [True, True, True, False]


def test_a_difference_at_a_size_that_had_passed_makes_all_sizes_new(outcome, root, monkeypatch):
    sizes = [(2, 5)] * 2 + [(2, 9), (2, 7), (2, 7)]
    outcome(training(sizes), root)

    def wrong_at_one_size(binding, weights, batch, start=None, original=Binding.forward):
        outputs, saved = original(binding, weights, batch, start)
        return {name: output + (batch["0"].shape[1] == 7) for name, output in outputs.items()}, saved

    monkeypatch.setattr(Binding, "forward", wrong_at_one_size)
    with pytest.warns(UserWarning, match="A check found that the file differs"):
        outcome(training(sizes), root)
    with pytest.warns(UserWarning, match="At B=2, T=7"):
        assert outcome(training(sizes), root)[0] == outcome(training(sizes))[0]


def test_a_check_that_does_not_fit_in_memory_leaves_its_size_eager(outcome, root, monkeypatch):
    tries = []

    def has_room(_):
        tries.append(True)
        return len(tries) != 3

    monkeypatch.setattr("flatstep.training.runtime.trust.Trust.has_room", has_room)
    sizes = [(2, 5), (2, 5), (2, 9), (2, 9), (2, 5)]
    with pytest.warns(UserWarning, match="does not fit in memory"):
        found, counts = outcome(training(sizes), root)
    assert found == outcome(training(sizes))[0] and (counts.flat, counts.eager) == (4, 1)
