from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import flatstep
from tests.scripts import optimized


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.delenv("FLATSTEP", raising=False)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def optimize(open_session):
    return partial(optimized, open_session)


@pytest.fixture(scope="session")
def outcome():
    """`train(prepare)` returns a model and more tensors. This gives the bytes of all that, and the model's counts."""

    def outcome(train, root=None):
        torch.manual_seed(0)
        model, *more = train(partial(flatstep.attach, root=root) if root else lambda model: model)
        grads = [param.grad for param in model.parameters()]
        leaves = tree_leaves([dict(model.state_dict()), grads, more, torch.get_rng_state()])
        dense = (x.detach().contiguous().view(-1) if isinstance(x, torch.Tensor) else None for x in leaves)
        return [x if x is None else x.view(torch.uint8).numpy().tobytes() for x in dense], flatstep.counts(model)

    return outcome


@pytest.fixture
def three_commands(outcome, optimize, tmp_path):
    """Trains with the line, optimizes, and trains again. Both runs must end as one without it does."""

    def three_commands(train, rewrite=False):
        expected, _ = outcome(train)
        assert outcome(train, tmp_path)[0] == expected, "recording has changed the result"
        optimize(tmp_path, rewrite)
        found, counts = outcome(train, tmp_path)
        assert found == expected
        return counts

    return three_commands


@pytest.fixture
def through_the_gate(warm, outcome, tmp_path):
    """Records, runs a real loop, and trains again. The gate must find every attempt byte-equal."""

    def through_the_gate(train):
        expected = outcome(train, tmp_path)[0]
        with flatstep.Optimizer("cpu", root=tmp_path, llm="none", promote_runs=1, budget=1) as optimizer:
            verdicts = {attempt.verdict for attempt in optimizer.run()}
        assert verdicts and verdicts <= {"faster", "slower", "inconclusive"}
        found, counts = outcome(train, tmp_path)
        assert found == expected
        return counts

    return through_the_gate
