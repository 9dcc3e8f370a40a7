"""Compiled flex attention stays one call, wherever its mask comes from."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import flatstep
import tests.flex_on_a_cpu  # noqa: F401

pytestmark = pytest.mark.slow

LENGTH, HEADS, WIDTH = 16, 2, 16
attend = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
compiled_block_mask = torch.compile(create_block_mask, backend="eager")
POSITIONS = torch.arange(LENGTH)


def causal(b, h, q, kv):
    return q >= kv


def near(b, h, q, kv, window):
    return q - kv < window


def mask_of(documents, window=6, create=create_block_mask):
    rule = and_masks(causal, lambda b, h, q, kv: documents[q] == documents[kv], partial(near, window=window))
    return create(rule, None, None, LENGTH, LENGTH, device=documents.device, BLOCK_SIZE=4)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.slopes, self.cap = nn.Linear(WIDTH, 3 * WIDTH), nn.Parameter(torch.rand(HEADS)), 2.0

    def forward(self, x, mask):
        return self.attend(x, block_mask=mask, scale=0.25, kernel_options={"BLOCK_M": 16})

    def attend(self, x, **options):
        return attend(*self.qkv(x).view(1, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4), **options)


class WithScores(Attention):
    def forward(self, x, mask):
        slopes, cap = self.slopes * 2, self.cap

        def scores(score, b, h, q, kv):
            return (score / cap).tanh() + slopes[h] * (kv - q)

        out, aux = self.attend(x, block_mask=mask, score_mod=scores, return_aux=AuxRequest(lse=True))
        return out * aux.lse.sigmoid()[..., None]


class Checkpointed(Attention):
    def forward(self, x, mask):
        return checkpoint(super().forward, x, mask, use_reentrant=False).tanh()


class MakesItsMask(Attention):
    def forward(self, x, documents):
        return self.attend(x, block_mask=mask_of(documents, create=compiled_block_mask))


class KeepsItsMask(Attention):
    def __init__(self):
        super().__init__()
        self.mask = mask_of(POSITIONS // 5)

    def by_distance(self, score, b, h, q, kv):
        return score + self.slopes[h] * (kv - q)

    def forward(self, x, _documents):
        return self.attend(x, block_mask=self.mask, score_mod=self.by_distance)


def training(model, argument):
    def train(prepare):
        torch.compiler.reset()
        net = prepare(model())
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(12):
            optimizer.zero_grad()
            documents = (torch.rand(LENGTH) < 0.3).cumsum(0)
            net(torch.randn(LENGTH, WIDTH), argument(documents, step)).square().mean().backward()
            optimizer.step()
        return (net,)

    return train


@pytest.mark.parametrize("model", [Attention, WithScores, pytest.param(Checkpointed, marks=pytest.mark.exhaustive)])
def test_each_call_may_bring_a_mask_of_its_own(three_commands, model):
    assert three_commands(training(model, lambda documents, _: mask_of(documents)), rewrite=True).flat == 12


@pytest.mark.parametrize("model", [MakesItsMask, pytest.param(KeepsItsMask, marks=pytest.mark.exhaustive)])
def test_the_mask_may_be_the_models_own(three_commands, model):
    assert three_commands(training(model, lambda documents, _: documents), rewrite=True).flat == 12


def test_a_mask_with_another_rule_is_eager(three_commands, recwarn):
    counts = three_commands(training(Attention, lambda documents, step: mask_of(documents, 6 if step < 11 else 3)))
    assert (counts.flat, counts.eager) == (11, 1)
    assert any("keywords.window` is 3, and was 6" in str(each.message) for each in recwarn)


def test_a_mask_that_reads_a_global_tensor_is_refused_with_its_name(outcome, tmp_path):
    mask = create_block_mask(lambda b, h, q, kv: POSITIONS[q] >= kv, None, None, LENGTH, LENGTH, device="cpu")
    with pytest.warns(UserWarning, match="`1.mask_mod` reads the global tensor `POSITIONS`"):
        assert outcome(training(Attention, lambda *_: mask), tmp_path)[1].eager == 12


class Uncompiled(Attention):
    def attend(self, x, **options):
        return flex_attention(*self.qkv(x).view(1, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4), **options)


@pytest.mark.exhaustive
def test_without_torch_compile_it_is_refused_with_its_line(outcome, optimize, tmp_path, recwarn):
    outcome(training(Uncompiled, lambda documents, _: mask_of(documents)), tmp_path)
    with pytest.raises(flatstep.FlatstepError, match=r"test_flex_attention.py, line \d+ .*Compile it before"):
        optimize(tmp_path)


def test_it_passes_the_gate(warm, outcome, tmp_path):
    train = training(WithScores, lambda documents, _: mask_of(documents))
    expected = outcome(train, tmp_path)[0]
    with flatstep.Optimizer("cpu", root=tmp_path, llm="none", promote_runs=1, budget=1) as optimizer:
        verdicts = {attempt.verdict for attempt in optimizer.run()}
    assert verdicts and verdicts <= {"faster", "slower", "inconclusive"}
    found, counts = outcome(train, tmp_path)
    assert found == expected and counts.flat == 12
