import pytest
import torch

from agent.compiler import NotApplicable
from tests.native_calls import function_of


def test_ops_write_into_kept_memory_with_the_same_bits(rewrite, threads):
    x, tokens = torch.randn(600, 300), torch.randint(5, (4, 150))
    grad = (x * (torch.rand(600, 1) < 0.5)).view(4, 150, 300)
    calls = [
        ("aten._log_softmax.default({}, 1, False)", [x], 1),
        ("aten._log_softmax_backward_data.default({}, {}, 1, torch.float32)", [x, -x.abs()], 1),
        ("aten.gelu.default({})", [x.T], 1),
        ("aten.add.Tensor({}, 2)", [x], 1),
        ("aten.embedding_dense_backward.default({}, {}, 500, -1, False)", [grad, tokens], 1),
        ("aten.embedding_dense_backward.default({}, {}, 500, 3, False)", [grad.mT.contiguous().mT, tokens.int()], 1),
    ]
    unchanged = [
        ("aten.embedding_dense_backward.default({}, {}, 500, -1, True)", [grad, tokens], 1),
        ("aten.t.default({})", [x], 1),
        ("aten.gelu.default({})", [x[:9]], 1),
    ]
    rewritten = rewrite(*function_of(calls + unchanged), "keep_memory")
    assert rewritten.count("library.empty(") == len(calls) and "release = library.keep_memory()" in rewritten


def test_it_can_come_twice_and_before_the_native_driver(rewrite):
    source, inputs = function_of([("aten.mm.default({}, {})", [torch.randn(600, 8), torch.randn(8, 300)], 1)])
    assert rewrite(source, inputs, "native_driver", "keep_memory", "keep_memory").count("keep_memory()") == 1
    assert rewrite(source, inputs, "keep_memory", "native_driver").count("keep_memory()") == 1


def test_a_file_of_small_tensors_is_left_alone(rewrite):
    with pytest.raises(NotApplicable, match="no large tensor"):
        rewrite(*function_of([("aten.gelu.default({})", [torch.randn(50, 50)], 1)]), "keep_memory")
