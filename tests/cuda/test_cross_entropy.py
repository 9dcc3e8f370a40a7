import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from agent.compiler.backend import Rendered
from agent.compiler.cuda.backend import Cuda
from tests.random_programs import HEAD

FILE = """def forward(saved, x, labels):
    wide = aten._to_copy.default(x, dtype={wide})
    scores = aten._log_softmax.default(wide, 1, False)
    loss, count = aten.nll_loss_forward.default(scores, labels, None, {reduction}, {ignored})
    saved["loss"] = [scores, count]
    return loss


def backward(saved, labels, seed):
    [scores, count] = saved.pop("loss")
    a = aten.nll_loss_backward.default(seed, scores, labels, None, {reduction}, {ignored}, count)
    b = aten._log_softmax_backward_data.default(a, scores, 1, {wide})
    grad = aten._to_copy.default(b, dtype={dtype})
    return grad
"""


@pytest.mark.parametrize(
    ("dtype", "wide", "classes", "reduction", "ignored"),
    [
        (torch.bfloat16, torch.float32, 10_257, 1, -100),  # each row starts at another alignment
        (torch.bfloat16, torch.bfloat16, 512, 1, 3),
        (torch.float16, torch.float32, 4096, 2, -100),
        (torch.float32, torch.float32, 51, 0, -1),
        pytest.param(torch.bfloat16, torch.float32, 128_256, 1, -100, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_only_the_logits_are_kept(card, dtype, wide, classes, reduction, ignored):
    x, labels = torch.randn(7, classes).to(card.device, dtype) * 4, torch.randint(classes, (7,), device=card.device)
    labels[:3] = torch.tensor([ignored, 0, classes - 1])
    seed = torch.full(() if reduction else (7,), 0.3, dtype=wide, device=card.device)

    def call(module):
        return module.forward(saved := {}, x, labels), module.backward(saved, labels, seed)

    source = HEAD + FILE.format(dtype=dtype, wide=wide, reduction=reduction, ignored=ignored)
    if dtype == wide:
        source = re.sub(r"    wide = .*\n", "", source).replace("(wide,", "(x,")
    fused = card.rewrite(source, call, "fuse_cross_entropy")
    assert not card.refused and set(re.findall(r"aten\.(\w+)", fused)) == {"nll_loss_forward", "nll_loss_backward"}
    eager = F.cross_entropy(x.to(wide), labels, ignore_index=ignored, reduction=("none", "mean", "sum")[reduction])
    torch.testing.assert_close(call(card.load(fused))[0], eager)


def test_the_kernels_keep_their_bytes_under_the_gates_stresses(card):
    x, labels = torch.randn(7, 512).to(card.device, torch.bfloat16), torch.randint(512, (7,), device=card.device)
    at_labels = F.one_hot(labels, 512).bool()
    logits = [x, x * 1e33, x * 0, *(x.masked_fill(at_labels, value) for value in (torch.inf, -torch.inf, torch.nan))]

    def call(module):
        return [
            (module.forward(saved := {}, each, targets), module.backward(saved, targets, x.new_tensor(seed).float()))
            for each in logits
            for targets, seed in ((labels, -0.0), (labels, 1e35), (torch.full_like(labels, -100), 1.0))
        ]

    source = HEAD + FILE.format(dtype=x.dtype, wide=torch.float32, reduction=1, ignored=-100)
    assert "_log_softmax" not in card.rewrite(source, call, "fuse_cross_entropy")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    return loss", "    return loss, scores"),
        ("    return grad", "    return grad, scores"),
        ("    return grad", "    return grad, a"),
        ("labels, None", "labels, WEIGHT"),
    ],
)
def test_a_loss_whose_parts_are_used_otherwise_is_left_alone(card, old, new):
    x, labels = torch.randn(7, 64, device=card.device).bfloat16(), torch.randint(64, (7,), device=card.device)
    source = FILE.format(dtype=x.dtype, wide=torch.float32, reduction=1, ignored=-100).replace(old, new)
    source = f"{HEAD}WEIGHT = torch.ones(64, device='{card.device}')\n\n\n{source}"

    def call(module):
        return module.forward(saved := {}, x, labels), module.backward(saved, labels, x.new_ones((), dtype=torch.float))

    assert card.rewrite(source, call, "fuse_cross_entropy") == source


def test_a_loss_whose_kernel_does_not_compile_is_left_alone_with_a_note(card):
    x, labels = torch.randn(7, 64, device=card.device).bfloat16(), torch.randint(64, (7,), device=card.device)
    source = HEAD + FILE.format(dtype=x.dtype, wide=torch.float32, reduction=1, ignored=-100)

    def call(module):
        return module.forward(saved := {}, x, labels), module.backward(saved, labels, x.new_ones((), dtype=torch.float))

    with mock.patch.object(Cuda, "render", lambda *_: Rendered("KERNEL(32)", "() { nonsense(); }")):
        assert card.rewrite(source, call, "fuse_cross_entropy") == source
    assert re.match("Dropped the cross-entropy of x in forward: it does not compile.*nonsense", *card.refused)
