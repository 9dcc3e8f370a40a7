import pytest
import torch

from agent.compiler.cpu import native_ops


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def threads(request, monkeypatch):
    monkeypatch.setattr(native_ops, "_ALLOWANCE_S", 100)  # the clock must not decide a test
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)
