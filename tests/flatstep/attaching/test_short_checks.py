"""A costly model's call at a new size is compared with eager on one layer of each kind."""

import shutil

import pytest
import torch

from flatstep.files.manifest import COSTLY_FLOPS
from tests.row_models import Transformer, batch, padded

LAYERS = 4


@pytest.fixture(autouse=True)
def every_step_is_costly(monkeypatch):
    monkeypatch.setitem(COSTLY_FLOPS, "cpu", 0)


def training(lengths, layers=None):
    """`layers` gets the number of layers that eager has computed in each step."""

    def train(prepare):
        model = prepare(Transformer(layers=LAYERS))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for length in lengths:
            with torch.profiler.profile() if layers is not None else torch.enable_grad() as profile:
                model(*batch(padded(length)))["loss"].backward()
            if layers is not None:
                layers.append(sum(event.name == "aten::layer_norm" for event in profile.events()))
            optimizer.step()
            optimizer.zero_grad()
        return (model,)

    return train


@pytest.fixture(scope="module")
def made(outcome, optimize, tmp_path_factory):
    root, threads = tmp_path_factory.mktemp("short"), torch.get_num_threads()
    torch.set_num_threads(1)
    outcome(training([9, 12, 7, 10]), root)
    torch.set_num_threads(threads)
    optimize(root)
    return root


@pytest.fixture
def file(made, tmp_path):
    """A copy whose sizes no other test has checked."""
    file = shutil.copytree(made, tmp_path / "root") / "targets/cpu/optimized_models/transformer_rank0.py"
    file.write_text(f"{file.read_text()}# {tmp_path}\n")
    return file


def test_only_calls_1_and_16_are_checked_in_full(outcome, file):
    lengths = [9, 9, 11, 9, 9, 13, 11] + [9] * 10
    found, counts = outcome(training(lengths, layers := []), file.parents[3])
    assert found == outcome(training(lengths))[0] and not counts.eager
    assert layers == [LAYERS, 1, 1, 1, 0, 1, 0, 1] + [0] * 7 + [LAYERS, 0]


@pytest.mark.parametrize("value", ['weights[layer + "mlp.3.bias"]', '"out.bias"] = grad_out_bias'])
def test_a_size_at_which_a_layer_differs_is_still_found(outcome, file, value):
    assert value in file.read_text()
    file.write_text(file.read_text().replace(value, f"{value} + (T == 11)"))
    lengths = [9, 9, 11, 9, 13, 11]
    with pytest.warns(UserWarning, match="At T=11, a check found that the file differs from eager"):
        found, counts = outcome(training(lengths, layers := []), file.parents[3])
    assert found == outcome(training(lengths))[0] and (counts.flat, counts.eager) == (4, 2)
    assert layers == [LAYERS, 1, 1 + LAYERS, 1, 1, LAYERS]
