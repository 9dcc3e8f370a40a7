"""Weight gradients on a side stream, and the check that finds a missing wait."""

import re
import textwrap

import pytest
import torch

from agent.compiler.program import Program
from agent.rewrites import NotApplicable, overlap_weight_gradients
from bench.worker.waits.ledger import MissingWait
from tests.missing_waits import quoted_lines, without_each_wait

NAME = "overlap_weight_gradients"
SOURCE = """import torch

aten = torch.ops.aten


def layer_backward(weights, saved, grads, grad):
    [x, h_1, h_2, h_3] = saved.pop("layer")
    t = aten.t.default(grad)
    mm = aten.mm.default(t, h_3); del t
    grads["d"] = mm; del mm
    d = weights["d"]
    mm_1 = aten.mm.default(grad, d)
    grad_3 = aten.tanh_backward.default(mm_1, h_3); del mm_1, h_3
    t_1 = aten.t.default(grad_3)
    mm_2 = aten.mm.default(t_1, h_2); del t_1
    tied = aten.t.default(mm_2); del mm_2
    a = weights["a"]
    a_t = aten.t.default(a)
    mm_3 = aten.mm.default(grad_3, a_t); del grad_3
    grad_2 = aten.tanh_backward.default(mm_3, h_2); del mm_3, h_2
    view = aten.view.default(grad_2, [2, 3, 8])
    transpose = aten.transpose.int(view, 1, 2); del view
    view_1 = aten.view.default(h_1, [2, 3, 8])
    bmm = aten.bmm.default(transpose, view_1); del transpose, view_1
    grad_b = aten.sum.dim_IntList(bmm, [0]); del bmm
    grads["b"] = grad_b; del grad_b
    b = weights["b"]
    mm_4 = aten.mm.default(grad_2, b); del grad_2
    grad_1 = aten.tanh_backward.default(mm_4, h_1); del mm_4, h_1
    return grad_1, x, tied


def step(weights, batch, grad_loss, groups):
    saved, grads = {"layer": [batch["x"]]}, {}
    for weight in (weights["a"].t(), weights["b"].t(), weights["a"]):
        saved["layer"].append(torch.mm(saved["layer"][-1], weight).tanh())
    y = torch.mm(saved["layer"][-1], weights["d"].t())
    grad, x, tied = layer_backward(weights, saved, grads, y * grad_loss)
    grads["a"] = torch.mm(grad.t(), x) + tied
    return y.sum(), grads
"""


@pytest.fixture
def draw(card):
    weights = {name: torch.randn(8, 8, device=card.device) / 3 for name in "abd"}
    return lambda: (weights, {"x": torch.randn(6, 8, device=card.device)}, torch.randn((), device=card.device), {})


def is_equal(card, source, inputs):
    """To the plain file, over several calls."""
    with card.with_late_streams():
        results = [[module.step(*each) for each in inputs] for module in map(card.load, (SOURCE, source))]
    return all(map(torch.equal, *map(torch.utils._pytree.tree_leaves, results)))


@pytest.mark.parametrize(
    "names", [[NAME], [NAME, "clean_up", "direct_calls"], [NAME, "cuda_graph"], ["cuda_graph", NAME]], ids=" ".join
)
def test_the_bits_stay_and_each_wait_is_needed(card, draw, names):
    source, inputs = SOURCE, [draw() for _ in range(4)]
    for name in names:
        source = card.rewritten(source, lambda module: module.step(*inputs[0]), name)
    assert source.count("= start_on_side_stream(") == 3 and is_equal(card, source, inputs)
    card.check_waits(source, lambda step: [step(*each) for each in inputs])
    mutants = dict(without_each_wait(source))
    assert len(mutants) == 3
    for mutant in mutants.values():
        with pytest.raises(MissingWait) as finding:
            card.check_waits(mutant, lambda step: step(*inputs[0]))
        assert "matmul(a, b, out=product)" in str(finding.value) and len(quoted_lines(str(finding.value))) >= 2
        if card.stand_in and "cuda_graph" not in names:  # on a card it is luck whether a race shows
            assert not is_equal(card, mutant, inputs)


def test_no_more_products_are_in_flight_than_was_asked_for(card, draw):
    module, layouts, _ = card.run(SOURCE, lambda module: module.step(*draw()))
    for most, expected in ((1, "swswsw"), (2, "sswsw"), (3, "sssw")):
        source = overlap_weight_gradients.rewrite(Program(SOURCE, layouts, vars(module), "cuda"), most)
        assert "".join(each[0] for each in re.findall(r"(?<== )start_on|wait\(\)", source)) == expected
    for device, most, reason in (("cpu", 2, "for CUDA"), ("cuda", 0, "from 1 up")):
        with pytest.raises(NotApplicable, match=reason):
            overlap_weight_gradients.rewrite(Program(SOURCE, layouts, vars(module), device), most)


def test_a_statement_that_writes_waits_for_the_side_stream(card, draw):
    source = SOURCE.replace("aten.tanh_backward.default(mm_3, h_2)", "h_2.mul_(h_2).neg_().add_(1).mul(mm_3)")
    inputs = draw()
    source = card.rewrite(source, lambda module: module.step(*inputs), NAME)
    assert "= start_on_side_stream(" in source
    card.check_waits(source, lambda step: step(*inputs))


HEAD = """import runpy
import torch

side, other = torch.cuda.Stream(), torch.cuda.Stream()
state = {}


def step(w):
    main = torch.cuda.current_stream()
    x = w + 1
"""
FORK = "side.wait_stream(main)\nwith torch.cuda.stream(side): y = x * 2\n"
KERNEL = """
kit = runpy.run_path(__file__.replace("rank0", "kit"))
source = 'extern "C" __global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }'
twice = kit["CudaLibrary"](source).kernel("twice", "f32[8, 8] -> f32[8, 8]", blocks=1, threads=64)
"""
RIGHT = {
    "wait_stream": FORK + "main.wait_stream(side)\nreturn y + 1",
    "Event.wait": FORK + "done = torch.cuda.Event()\ndone.record(side)\ndone.wait()\nreturn y + 1",
    "a stream's synchronize": FORK + "side.synchronize()\nreturn y + 1",
    "the device's synchronize": FORK + "torch.cuda.synchronize()\nreturn y + 1",
    "a wait through a third stream": FORK + "other.wait_stream(side)\nmain.wait_stream(other)\nreturn y + 1",
    "record_stream": FORK + "x.record_stream(side)\ndel x\nz = w * 3\nmain.wait_stream(side)\nreturn y + z",
    "freeing just before the wait": FORK + "del x\nmain.wait_stream(side)\nreturn y + 1",
    "reads and views beside each other": FORK + "z = x + torch.zeros_like(y.t())\nmain.wait_stream(side)\nreturn z",
    "a result freed before the next fork": (FORK + "main.wait_stream(side)\nx = y + 1\ndel y\n") * 2 + "return x",
    "different columns": "side.wait_stream(main)\nwith torch.cuda.stream(side): x[:, :4].mul_(2)\n"
    "x[:, 4:].mul_(3)\nmain.wait_stream(side)\nreturn x",
    "a graph of its own": "if not state:\n    state.update(graph=torch.cuda.CUDAGraph(), x=x)\n"
    "    with torch.cuda.graph(state['graph']): state['y'] = x * 2\n"
    "state['x'].copy_(w)\nstate['graph'].replay()\nreturn state['y'].clone()",
    "kernels": "side.wait_stream(main)\nwith torch.cuda.stream(side): y = twice(x)\n"
    "main.wait_stream(side)\nreturn twice(y)",
}
# The body, words of the finding, and the code on the lines that it must name.
WRONG = {
    "an early read": (FORK + "z = y + 1\nmain.wait_stream(side)", "main stream reads", "z = y + 1", "y = x * 2"),
    "a read on the host": (FORK + "y[0, 0].item()", "main stream reads", "item()", "y = x * 2"),
    "an early start": ("with torch.cuda.stream(side): y = x * 2", "side stream reads", "y = x * 2", "x = w + 1"),
    "an early start on a weight": ("with torch.cuda.stream(side): y = w * 2", "code that calls the step", "y = w * 2"),
    "an event that is recorded too early": (
        "done = side.record_event()\n" + FORK + "done.wait()\nreturn y + 1",
        "main stream reads",
        "return y + 1",
        "y = x * 2",
    ),
    "an overwritten input": (FORK + "x[1:].zero_()", "may still be reading", "zero_()", "y = x * 2"),
    "a freed input": (FORK + "del x\nz = w * 3", "is freed while a side stream", "z = w * 3", "y = x * 2", "del x"),
    "a storage that is resized": (
        FORK + "x.untyped_storage().resize_(0)\nz = w * 3",
        "is freed while a side stream",
        "z = w * 3",
        "y = x * 2",
        "resize_(0)",
    ),
    "a freed result": (
        FORK + "main.wait_stream(side)\nz = y + 1\ndel y\nwith torch.cuda.stream(side): v = x * 3",
        "is freed while the main stream",
        "v = x * 3",
        "z = y + 1",
        "del y",
    ),
    "an output that is made after the fork": (
        "side.wait_stream(main)\nw.sum()\ny = torch.empty_like(x)\nwith torch.cuda.stream(side): torch.neg(x, out=y)",
        "is freed while the main stream",
        "out=y",
        "w.sum()",
        "w.sum()",
    ),
    "no join": (FORK + "return y", "returns, and did not wait for a side stream", "return y", "y = x * 2"),
    "a kernel's early read": (FORK + "z = twice(y)", "main stream reads", "z = twice(y)", "y = x * 2"),
    "a kernel's early start": (
        "y = twice(x)\nwith torch.cuda.stream(side): z = twice(y)",
        "side stream reads",
        "z = twice(y)",
        "y = twice(x)",
    ),
}


def check(card, body):
    source = HEAD + textwrap.indent(body, "    ") + "\n" + (KERNEL if "twice" in body else "")
    card.check_waits(source, lambda step: [step(torch.ones(8, 8, device=card.device)) for _ in range(2)])


@pytest.mark.parametrize("name", RIGHT)
def test_a_file_that_waits_passes(card, name):
    check(card, RIGHT[name])


@pytest.mark.parametrize("name", WRONG)
def test_a_missing_wait_is_found_with_its_lines(card, name):
    body, words, *code = WRONG[name]
    with pytest.raises(MissingWait, match=words) as finding:
        check(card, body)
    assert all(part in line for part, line in zip(code, quoted_lines(str(finding.value)), strict=True)), finding.value
