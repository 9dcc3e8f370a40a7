"""Whatever a script does with the outputs of a flat call, its gradients are eager's."""

import copy
import functools
import pickle
import shutil

import pytest
import torch

import flatstep
from tests import random_scripts
from tests.random_scripts import STEPS, Attending, Autocast, Script, Towers, WithLoss, loss_of, plain

CHECKED, UNCHECKED = 3, 5  # counted from 0


class OneOddStep(Script):
    def __init__(self, kind, root, use, step):
        super().__init__(kind, root=root)
        self._odd, self._odd_step = [step], lambda: use(self, self.call())


@pytest.fixture(scope="module")
def root_of(tmp_path_factory, open_session):
    @functools.cache
    def root_of(kind):
        random_scripts.make_file(kind, root := tmp_path_factory.mktemp("root"), functools.partial(open_session, "cpu"))
        return root

    return root_of


def ordered_hooks(script, outputs):
    random_scripts.noisy_hooks(script.model, None)
    plain(script, script.call())


def two_steps_of_asking(script, outputs):
    loss = loss_of(outputs)
    for _ in range(2):
        script.kept.append(torch.autograd.grad(loss, [outputs[1], script.model.last.bias], retain_graph=True))
    loss.backward()


def removed_hook(script, outputs):
    outputs[-1].register_hook(torch.neg).remove()
    plain(script, outputs)


def hooked_and_written(script, outputs):
    outputs[0].register_hook(torch.neg)
    random_scripts.written_output(script, outputs)


USES = [
    (Attending, hooked_and_written, "writes to the model's output `0`"),
    (WithLoss, random_scripts.hooked_output, "wants the gradient of the output `2`"),
    (WithLoss, random_scripts.retained_output, "wants the gradient of the output `2`"),
    (WithLoss, random_scripts.gradient_at_an_output, "wants the gradient of the output `2`"),
    (WithLoss, two_steps_of_asking, "wants the gradient of the output `1`"),
    (WithLoss, random_scripts.penalty_at_an_output, "wants the gradient"),
    (WithLoss, random_scripts.penalty_on_the_weights, "create_graph=True"),
    (Autocast, random_scripts.penalty_on_the_weights, "create_graph=True"),
    (Towers, random_scripts.penalty_on_the_weights, "create_graph=True"),
    (WithLoss, random_scripts.batched, "batched"),
    (WithLoss, random_scripts.second_loss_after_eval, "sends gradients into"),
    (Towers, random_scripts.one_pass_for_each, "sends gradients into"),
    (Attending, random_scripts.written_output, "writes to the model's output `0`"),
    (WithLoss, removed_hook, None),
    (WithLoss, ordered_hooks, None),
    (Autocast, ordered_hooks, None),
]


@pytest.mark.parametrize("step", [CHECKED, UNCHECKED], ids=["checked", "unchecked"])
@pytest.mark.parametrize(("kind", "use", "reason"), USES)
def test_the_gradients_are_eagers(root_of, recwarn, kind, use, reason, step):
    expected = OneOddStep(kind, None, use, step).run()
    script = OneOddStep(kind, root_of(kind), use, step)
    assert isinstance(expected, list) and script.run() == expected, getattr(script, "error", None)
    counts = flatstep.counts(script.model)
    assert counts.flat >= step and [reason in each for each in counts.reasons] == ([True] if reason else [])
    assert reason or counts.flat >= STEPS


def test_an_inner_output_prints_copies_and_pickles_as_a_plain_tensor(root_of):
    script = Script(WithLoss, root=root_of(WithLoss))
    loss, logits, _ = script.call()
    assert repr(logits).startswith("tensor(") and b"flatten" not in pickle.dumps(logits)
    assert {type(x) for x in (loss, logits + 1, copy.copy(logits))} == {torch.Tensor}
    loss.backward()
    assert type(logits) is torch.Tensor


def test_a_second_pass_that_eager_might_allow_stops(root_of, tmp_path):
    script = Script(WithLoss, root=shutil.copytree(root_of(WithLoss), tmp_path / "copy"))
    loss, _, hidden = script.call()
    loss.backward(inputs=[script.model.last.weight])
    with pytest.raises(flatstep.FlatstepError, match=r"second backward pass.*Start the script again"):
        hidden.square().mean().backward()


def written_after_use(script, outputs):
    loss = outputs[1].sum()
    outputs[0].div_(3)
    (loss + outputs[0].sum()).backward()


def written_through_a_view(script, outputs):
    outputs[0][:, :2].div_(3)
    plain(script, outputs)


def third_derivative(script, outputs):
    loss = loss_of(outputs)
    for _ in range(2):
        loss = torch.autograd.grad(loss, script.model.last.weight, create_graph=True)[0].square().sum()
    loss.backward()


def weight_written_through_data(script, outputs):
    script.model.last.weight.data += 1
    sum(output.sum() for output in outputs).backward()


@pytest.mark.parametrize(
    "use", [written_after_use, written_through_a_view, third_derivative, weight_written_through_data]
)
@pytest.mark.filterwarnings("ignore:flatstep")
def test_a_pass_that_can_be_neither_stops_and_is_eager_from_the_next_start_on(root_of, tmp_path, use):
    root = shutil.copytree(root_of(Attending), tmp_path / "copy")
    Script(Attending, root=root).run()  # so that no size is new, and the odd call is not checked
    assert (script := OneOddStep(Attending, root, use, UNCHECKED)).run() is flatstep.FlatstepError
    assert "Start the script again" in str(script.error)
    assert OneOddStep(Attending, root, use, UNCHECKED).run() == OneOddStep(Attending, None, use, UNCHECKED).run()
