"""The optimizer's kernel against torch's own optimizer on the card, or against the formulas that stand for that."""

import pytest
import torch

from agent.compiler.program import Program
from agent.rewrites import fuse_update
from flatten.jobs.drawn_update import DrawnUpdate
from tests.emulation.library import noting_addresses
from tests.updates import baseline, differences, update_of


def further(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("algorithm", "foreach", "dtypes"),
    [
        ("AdamW", True, ["bfloat16"]),
        pytest.param("SGD", True, ["float16", "float32"], marks=pytest.mark.slow),
        further("Adam", True, ["float32"]),
        further("Adam", False, ["bfloat16", "float32"]),
        further("SGD", False, ["bfloat16"]),
    ],
    ids=str,
)
def test_the_kernel_gives_torchs_bits_with_every_option(card, tmp_path, monkeypatch, algorithm, foreach, dtypes):
    def run(side, original=DrawnUpdate.run):
        with card.mode(), noting_addresses():
            original(side)

    monkeypatch.setattr(DrawnUpdate, "run", run)
    if card.stand_in:  # threads are slow here
        monkeypatch.setattr(fuse_update, "_SIZES", (9,))
    update = update_of(algorithm, foreach, *dtypes, largest=8_203 if card.stand_in else 1_000_003)
    source = baseline(update, tmp_path)
    source = fuse_update.rewrite(Program(source, {}, vars(card.load(source)), "cuda"))
    assert "KERNEL(256) update_all" in source
    assert not differences(update, card.load(source), card.device, ordinary=2)


@pytest.mark.gpu
def test_a_state_that_was_loaded_onto_the_card_is_served(card, tmp_path):
    update = update_of("AdamW", True, "float32", largest=9)
    eager, flat = (DrawnUpdate(update, card.device) for _ in range(2))
    flat.load(card.load(baseline(update, tmp_path)))
    for side in (eager, flat):
        side.draw(0)
        for state in side.optimizer.state.values():
            state["step"] = state["step"].to(card.device)
        side.run()
    expected = eager.tensors()
    assert all(torch.equal(x.cpu(), expected[name].cpu()) for name, x in flat.tensors().items())
