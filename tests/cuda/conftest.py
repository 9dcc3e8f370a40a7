import pytest
import torch

from tests.emulation.cards import Card, EmulatedCard


@pytest.fixture
def card(request, tmp_path):
    """The GPU under --gpu, and otherwise the emulation."""
    if not request.config.getoption("gpu"):
        with EmulatedCard(tmp_path).in_use() as card:
            yield card
        return
    assert torch.cuda.is_available(), f"--gpu needs a GPU, and torch {torch.__version__} sees none"
    with Card(tmp_path).in_use() as card:
        yield card
