import pytest
import torch

from agent.compiler.program import Program
from agent.rewrites import NotApplicable, cuda_graph

SOURCE = """import torch


def step(weights, batch, grad_loss, groups):
    y = torch.mm(batch["x"], weights["w"])
    return y.sum(), {"w": torch.mm(batch["x"].t(), y) * grad_loss}
"""


def step_of(source):
    exec(source, namespace := {})
    return namespace["step"]


def draw(device):
    return {"x": torch.randn(3, 4, device=device)}, torch.randn((), device=device), {}


def test_the_first_call_is_not_captured():
    graphed, weights, rest = (
        cuda_graph.rewrite(Program(SOURCE, {}, {}, "cuda")),
        {"w": torch.randn(4, 5)},
        draw("cpu"),
    )
    assert "CUDAGraph" in graphed
    torch.testing.assert_close(step_of(graphed)(weights, *rest), step_of(SOURCE)(weights, *rest), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("source", "device", "reason"),
    [
        (SOURCE, "cpu", "for CUDA"),
        (SOURCE.replace("y.sum()", "y.sum().item()"), "cuda", "line 6 depends on values"),
        (SOURCE.replace('"w"])', '"w"])  # f32[?, 5]'), "cuda", "line 5 depends on values"),
        (SOURCE + "graph = torch.cuda.CUDAGraph\n", "cuda", "no longer a plain function"),
    ],
)
def test_what_a_graph_cannot_hold_is_left_alone(source, device, reason):
    with pytest.raises(NotApplicable, match=reason):
        cuda_graph.rewrite(Program(source, {}, {}, device))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_replays_follow_new_batches_and_moved_weights_and_give_new_tensors():
    plain, graphed = step_of(SOURCE), step_of(cuda_graph.rewrite(Program(SOURCE, {}, {}, "cuda")))
    all_weights, expected, found = [{"w": torch.randn(4, 5, device="cuda")} for _ in range(2)], [], []
    for number in range(8):
        weights, rest = all_weights[number // 4], draw("cuda")
        weights["w"].normal_()
        expected.append(plain(weights, *rest))
        found.append(graphed(weights, *rest))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
