import pytest
import torch

from agent.rewrites import NotApplicable
from tests.random_programs import HEAD

CHECKPOINTED = HEAD + (
    "def forward(weights, saved, x):\n"
    "    state = torch.get_rng_state()\n"
    '    w = weights["w"]\n'
    "    normed, _, _ = aten.native_layer_norm.default(x, [3], None, None, 1e-05)\n"
    "    a = aten.mm.default(normed, w); del normed\n"
    "    b, _ = aten.native_dropout.default(a, 0.5, True)\n"
    "    c, _ = aten.native_dropout.default(a, 0.5, True); del a\n"
    "    y = aten.mul.Tensor(b, c); del b, c\n"
    '    saved["f"] = [x, state]\n'
    "    return y\n\n\n"
    "def backward(weights, saved, grad):\n"
    '    [x, state] = saved.pop("f")\n'
    "    now = torch.get_rng_state()\n"
    "    torch.set_rng_state(state); del state\n"
    '    w = weights["w"]\n'
    "    normed, mean, _ = aten.native_layer_norm.default(x, [3], None, None, 1e-05)\n"
    "    a = aten.mm.default(normed, w)\n"
    "    b, mask = aten.native_dropout.default(a, 0.5, True)\n"
    "    c, _ = aten.native_dropout.default(a, 0.5, True); del a\n"
    "    torch.set_rng_state(now); del now\n"
    "    d = aten.addcmul.default(mean, mask, c)\n"
    "    e = aten.addmm.default(d, grad, w)\n"
    "    return e\n\n\n"
    "def f(x, w):\n"
    "    saved, _ = {}, torch.manual_seed(0)\n"
    '    return [backward({"w": w}, saved, forward({"w": w}, saved, x)), torch.rand(2)]\n'
)
INPUTS = [torch.arange(48.0).view(16, 3).sin(), torch.arange(9.0).view(3, 3).cos()]


def test_backward_gets_forwards_values_and_masks_but_fetches_its_own_weights(rewrite):
    source = rewrite(CHECKPOINTED, INPUTS, "keep_activations")
    backward = source[source.index("def backward") :]
    assert '[mean, mask, c] = saved.pop("f")' in backward and 'w = weights["w"]' in backward
    assert not any(op in backward for op in ("layer_norm", "aten.mm", "dropout")) and "rng_state" not in source


def test_a_draw_that_cannot_be_paired_keeps_the_whole_replay(rewrite):
    source = CHECKPOINTED.replace(
        "b, mask = aten.native_dropout.default(a,", "b, mask = aten.native_dropout.default(normed,"
    )
    with pytest.raises(NotApplicable, match="repeats nothing"):
        rewrite(source, INPUTS, "keep_activations")
