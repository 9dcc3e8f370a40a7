import pytest
import torch

from agent.compiler.program import Program
from agent.rewrites import NotApplicable, cuda_graph

SOURCE = """import torch


def step(weights, batch, grad_loss, groups):
    y = torch.mm(batch["x"], weights["w"])
    return y.sum(), {"w": torch.mm(batch["x"].t(), y) * grad_loss}
"""


@pytest.fixture
def files(card):
    return card.load(SOURCE), card.load(cuda_graph.rewrite(Program(SOURCE, {}, {}, "cuda")))


def draw(card):
    return {"x": torch.randn(3, 4, device=card.device)}, torch.randn((), device=card.device), {}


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


def test_replays_follow_new_batches_and_moved_weights_and_spare_what_is_still_held(card, files):
    all_weights, results = [{"w": torch.randn(4, 5, device=card.device)} for _ in range(2)], [[], []]
    for number in range(10):
        weights, rest = all_weights[number // 4 % 2], draw(card)
        weights["w"].normal_()
        if number == 6:
            files[1].release()
        for file, own in zip(files, results, strict=True):
            own.append(file.step(weights, *rest))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_gradients_that_were_let_go_are_not_copied(card, files):
    weights = {"w": torch.randn(4, 5, device=card.device)}
    addresses = [files[1].step(weights, *draw(card))[1]["w"].data_ptr() for _ in range(4)]
    assert {*addresses[1:]} == {files[1].captured["grads"]["w"][0].data_ptr()}


def test_gradients_accumulate_in_a_parameter_with_no_new_capture(card, files):
    weights, batches = {"w": torch.randn(4, 5, device=card.device)}, [draw(card) for _ in range(5)]
    params, graphs = [torch.nn.Parameter(weights["w"]) for _ in files], []
    for file, param in zip(files, params, strict=True):
        file.step(weights, *batches[0])
        param.grad = file.step(weights, *batches[1])[1]["w"]
        for batch in batches[2:]:
            graphs.append(files[1].captured.get("graph"))
            param.grad.add_(file.step(weights, *batch)[1]["w"])
    assert torch.equal(params[0].grad, params[1].grad) and graphs[3] is files[1].captured["graph"]


def test_a_view_of_a_gradient_keeps_its_values(card, files):
    weights, batches = {"w": torch.randn(4, 5, device=card.device)}, [draw(card) for _ in range(5)]
    rows = [[file.step(weights, *batch)[1]["w"].detach()[1] for batch in batches] for file in files]
    torch.testing.assert_close(*rows, rtol=0, atol=0)
