"""Compiled flex attention stays one call, wherever its mask comes from."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, and_masks, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from transformers.integrations.flex_attention import WrappedFlexAttention

import flatstep
import tests.flex_on_a_cpu  # noqa: F401
from tests.hf_models import CONFIGS

pytestmark = pytest.mark.slow

LENGTH, HEADS, WIDTH = 16, 2, 16
attend = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
compiled_block_mask = torch.compile(create_block_mask, backend="eager")
POSITIONS = torch.arange(LENGTH)
SETTINGS = SimpleNamespace(shift=torch.tensor(0), words={"a secret": 1})


def causal(b, h, q, kv):
    return q >= kv


def near(b, h, q, kv, window):
    return q - kv < window


def shifted(b, h, q, kv):
    return POSITIONS[q] + SETTINGS.shift >= kv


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


class HoldsItsScores(Attention):
    def __init__(self):
        super().__init__()
        self.scores = lambda score, b, h, q, kv: score + self.slopes[h] * (kv - q)

    def forward(self, x, mask):
        return self.attend(x, block_mask=mask, score_mod=self.scores)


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


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [Attention, Checkpointed, HoldsItsScores])
def test_each_call_may_bring_a_mask_of_its_own(three_commands, model):
    assert three_commands(training(model, lambda documents, _: mask_of(documents)), rewrite=True).flat == 12


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [MakesItsMask, KeepsItsMask])
def test_the_mask_may_be_the_models_own(three_commands, model):
    assert three_commands(training(model, lambda documents, _: documents), rewrite=True).flat == 12


def test_a_mask_with_another_rule_is_eager(three_commands, recwarn):
    counts = three_commands(
        training(Attention, lambda documents, step: mask_of(documents, 6 if step < 11 else 3)), rewrite=True
    )
    assert (counts.flat, counts.eager) == (11, 1)
    assert any("keywords.window` is 3, and was 6" in str(each.message) for each in recwarn)


@pytest.mark.exhaustive
def test_a_mask_may_read_globals_that_change(three_commands, tmp_path, monkeypatch):
    def mask(_documents, step):
        monkeypatch.setattr(SETTINGS, "shift", torch.tensor(step % 3))
        SETTINGS.mask = create_block_mask(shifted, None, None, LENGTH, LENGTH, device="cpu")
        return SETTINGS.mask

    assert three_commands(training(Attention, mask)).flat == 12
    assert not any("a secret" in file.read_text() for file in tmp_path.glob("targets/cpu/*_models/*.*"))


def test_a_file_whose_function_is_gone_is_not_used(three_commands, outcome, tmp_path):
    train = training(WithScores, lambda documents, _: mask_of(documents))
    compiled = torch._dynamo.utils.counters["stats"]
    before = compiled["unique_graphs"]
    assert three_commands(train).flat == 12
    assert compiled["unique_graphs"] == before + 3, "a flat call uses what eager has compiled, in each of three runs"
    for manifest in tmp_path.glob("targets/cpu/optimized_models/*.json"):
        manifest.write_text(manifest.read_text().replace(".scores ", ".older "))
    with pytest.warns(UserWarning, match=r"\.older \w+ to a compiled function, and that code has changed"):
        assert outcome(train, tmp_path)[1].eager == 12


class Uncompiled(Attention):
    def attend(self, x, **options):
        return flex_attention(*self.qkv(x).view(1, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4), **options)


class CallsTheMask(Attention):
    def forward(self, x, mask):
        return self.qkv(x).sum(1) * mask.mask_mod(POSITIONS[0], POSITIONS[0], POSITIONS, POSITIONS // 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "words"), [(Uncompiled, "Compile it before"), (CallsTheMask, "runs outside torch.compile")]
)
def test_without_torch_compile_it_is_refused_with_its_line(outcome, optimize, tmp_path, recwarn, model, words):
    outcome(training(model, lambda documents, _: mask_of(documents)), tmp_path)
    with pytest.raises(flatstep.FlatstepError, match=rf"test_flex_attention.py, line \d+ .*{words}"):
        optimize(tmp_path)


class Llama(transformers.LlamaForCausalLM):
    def __init__(self):
        super().__init__(transformers.LlamaConfig(**CONFIGS["llama"], attn_implementation="flex_attention"))

    def forward(self, _x, documents):
        wrapped = WrappedFlexAttention(training=True)
        wrapped._compiled_flex_attention = attend
        return super().forward(documents[None], use_cache=False).logits


@pytest.mark.exhaustive
def test_a_model_of_transformers_is_served(three_commands, recwarn):
    assert three_commands(training(Llama, lambda documents, _: documents), rewrite=True).flat == 12


def test_it_passes_the_gate(through_the_gate):
    train = training(WithScores, lambda documents, _: mask_of(documents))
    assert through_the_gate(train).flat == 12
