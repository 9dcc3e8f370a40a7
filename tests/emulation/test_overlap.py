"""Whole steps with their weight gradients on a side stream that is as late as its waits allow."""

from types import SimpleNamespace

import pytest
import torch

import flatstep
from bench.gate.waits import require_waits
from bench.result import Rejection
from bench.side import Allowance
from bench.worker.waits.ledger import MissingWait
from flatten.control.baseline import flatten
from tests.emulation.cards import EmulatedCard
from tests.emulation.tracing import Flattened, alone_in_a_group
from tests.missing_waits import quoted_lines, without_each_wait

NAME = "overlap_weight_gradients"
WAITS_IN_THE_OTHER_HALF = """
plain_forward, plain_backward, works = forward, backward, []


def forward(*inputs):
    results = plain_forward(*inputs)
    works.append(torch.distributed.all_reduce(torch.ones(1), async_op=True))
    return results


def backward(*inputs):
    works.pop().wait()
    return plain_backward(*inputs)
"""


def through(call):
    """A `Flattened` calls a module, and the check hands over only the step."""
    return lambda step: [call(SimpleNamespace(step=step)) for _ in range(2)]


def require_each_wait(card, source, call):
    card.check_waits(source, through(call))
    mutants = dict(without_each_wait(source))
    for line, mutant in mutants.items():
        with pytest.raises(MissingWait) as finding:
            card.check_waits(mutant, through(call))
            pytest.fail(f"Line {line} is not missed: {source.splitlines()[line - 1]}")
        assert len(quoted_lines(str(finding.value))) >= 2, finding.value
    return len(mutants)


def test_a_llama_keeps_its_bytes_and_needs_each_of_its_waits(tmp_path):
    flattened = Flattened("llama3_tiny", seq_len=4, batch_size=1, dtype="bfloat16")
    with EmulatedCard(tmp_path).in_use() as card:
        call = flattened.on_values()
        source = card.rewrite(flattened.source, call, NAME)
        assert source.count("= start_on_side_stream(") == 8  # a layer's seven, and the head's
        assert require_each_wait(card, source, call) == 8


@pytest.mark.exhaustive
def test_under_tp_and_fsdp_each_wait_for_a_stream_or_a_collective_is_needed(tmp_path):
    """The other ranks are missing, so the values mean nothing."""
    with alone_in_a_group(), EmulatedCard(tmp_path).in_use() as card:
        flattened = Flattened("llama3_tiny", target="h100-sm90_tp2_fsdp2", seq_len=4, batch_size=1)
        call, source = flattened.on_values(), flattened.source
        for name in ("overlap_collectives", "delay_waits", NAME):
            source = card.rewritten(source, call, name)
        assert require_each_wait(card, source, call) > 12


@pytest.mark.slow
def test_a_recorded_models_halves_are_overlapped_and_each_must_wait_before_it_returns(
    open_session, tmp_path, monkeypatch
):
    monkeypatch.delenv("FLATSTEP", raising=False)
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(4, 4), torch.nn.Tanh())]
    model, threads = flatstep.attach(torch.nn.Sequential(*layers), root=tmp_path), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(8):
            model(torch.randn(6, 4)).square().mean().backward()
    finally:
        torch.set_num_threads(threads)
    with open_session("cpu", tmp_path) as session:
        flatten(session)
        files = session.read(session.stored.flattened)
        manifest = session.manifest(session.stored.flattened)
        with pytest.raises(Rejection, match=r"did not wait for a collective.\nReturns at .*return results"):
            require_waits(session, files.carry_over(files.sources[0] + WAITS_IN_THE_OTHER_HALF), Allowance(), None)

    weights = {name: x.detach() for name, x in model.named_parameters()}
    batch = {name: torch.randn(6, 4) for name in manifest.batch}
    with EmulatedCard(tmp_path).in_use() as card:
        for name, data in files.support.items():
            (tmp_path / name).write_bytes(data)

        def call(module):
            return module.step(weights, batch, torch.ones(()), {})

        source = card.rewrite(files.sources[0], call, NAME)
        assert require_each_wait(card, source, call) >= 2
