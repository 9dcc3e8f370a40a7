"""The model's Python runs once in every call, and a call is flat only if it makes the calls that the file is for."""

import contextlib
import gc
import random
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flatstep

STEPS, ODD = 9, 6  # calls 1, 2, 4 and 8 are checked, and the odd one is not


class Editable(nn.Module):
    """`edit` stands for a change of its code."""

    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2)
        self.calls, self.draws, self.edit = [], random.Random(0), None

    def forward(self, x):
        self.calls.append(self.draws.random())
        hidden = self.drop(self.first(x))
        return self.last(self.edit(self, hidden) if self.edit else hidden)


def training(edit, at=(ODD,), net=Editable, batch=lambda _: torch.randn(3, 4)):
    def train(prepare):
        model, seen = prepare(net()), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, STEPS + 1):
            model.edit = edit if step in at else None
            (model(batch(step)).square().mean() + vars(model).pop("penalty", 0)).backward()
            seen.append(vars(model).pop("seen", None))
            optimizer.step()
            optimizer.zero_grad()
        return model, seen, torch.tensor(getattr(model, "calls", []))

    return train


@pytest.fixture(scope="module")
def root(tmp_path_factory, outcome, optimize):
    root, threads = tmp_path_factory.mktemp("root"), torch.get_num_threads()
    torch.set_num_threads(1)
    outcome(training(None), root)
    torch.set_num_threads(threads)
    optimize(root)
    return root


def looks(model, hidden):
    model.seen = torch.Size(hidden.shape).numel(), hidden.dtype, hidden.requires_grad, len(hidden)
    model.calls.append(float(hidden.is_contiguous()))
    return hidden


@pytest.mark.parametrize("edit", [None, looks])
def test_what_makes_no_other_call_stays_flat_and_happens_once_a_call(root, outcome, edit, recwarn):
    found, counts = outcome(training(edit), root)
    assert found == outcome(training(edit))[0] and counts.flat == STEPS and not recwarn


def keeps(model, hidden):
    model.seen = hidden
    return hidden


def penalizes(model, hidden):
    model.penalty = hidden.square().mean()
    return hidden


def reads(model, hidden):
    model.seen = torch.tensor(hidden.tolist())
    return hidden


def hooks(_, hidden):
    hidden.register_hook(lambda grad: grad + torch.randn_like(grad))
    return hidden


def seeds(_, hidden):
    torch.manual_seed(3)
    return hidden


def without_gradient(model, hidden):
    with torch.no_grad():
        hidden.mul_(2)
    return hidden


def in_inference_mode(model, hidden):
    with torch.inference_mode():
        model.calls.append(float(hidden.sum()))
    return hidden


def on_another_device(model, hidden):
    with torch.device("meta"):
        model.calls.append(float(torch.ones(1).is_meta))
    return hidden


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, grad: grad / 2)


halve = Halved.apply  # bound before any call

EDITS = {
    "calls Tensor.clamp": lambda _, hidden: hidden.clamp(-100, 100),
    "keeps a result of .*dropout that": keeps,
    "calls Tensor.square": penalizes,
    "calls Tensor.tolist": reads,
    "passes a function to torch": hooks,
    "reads or sets the random state": seeds,
    "as a checkpoint does": lambda model, hidden: checkpoint(model.drop, hidden, use_reentrant=False),
    "Function CheckpointFunction": lambda model, hidden: checkpoint(model.drop, hidden, use_reentrant=True),
    "applies the autograd Function Halved": lambda _, hidden: halve(hidden),
    "calls Tensor.mul_.* with gradients False": without_gradient,
    "inference mode": in_inference_mode,
    "device=device meta": on_another_device,
    "passes a Generator": lambda _, hidden: hidden + torch.rand(8, generator=torch.Generator()),
}


@pytest.mark.parametrize("step", [ODD, 4], ids=["unchecked", "checked"])
@pytest.mark.parametrize("reason", EDITS)
def test_any_other_call_goes_on_eagerly_from_there(root, outcome, reason, step):
    train = training(EDITS[reason], at=[step])
    with pytest.warns(UserWarning, match=reason):
        found, counts = outcome(train, root)
    assert found == outcome(train)[0] and (counts.flat, counts.eager) == (STEPS - 1, 1)
    assert torch.random.default_generator is torch.default_generator, "torch is as it was after each call"


def test_an_edit_that_changes_no_bit_yet_is_never_flat(root, outcome, tmp_path, capsys):
    train = training(EDITS["calls Tensor.clamp"], at=range(STEPS + 1))
    with pytest.warns(UserWarning, match=r"test_model_python.py, line \d+\) calls Tensor.clamp"):
        found, counts = outcome(train, shutil.copytree(root, tmp_path / "copy"))
    assert found == outcome(train)[0] and counts.flat == 0
    assert "Recorded editable_2" in capsys.readouterr().err


def test_an_error_of_the_model_leaves_what_eager_leaves(root, outcome):
    def fails(model, hidden):
        model.seen = hidden
        raise KeyError

    def train(prepare):
        model = prepare(Editable())
        model.edit = fails
        with pytest.raises(KeyError):
            model(torch.randn(3, 4))
        return model, model.seen

    assert outcome(train, root)[0] == outcome(train)[0]


def in_a_thread(_, hidden):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, hidden).result()


def forgiving(model, hidden):
    with contextlib.suppress(Exception):
        return in_a_thread(model, hidden)
    return hidden


scripted = torch.jit.CompilationUnit("def scripted(x):\n    return x.sin()\n").scripted


def seeds_directly(_, hidden):
    torch.default_generator.manual_seed(3)
    return hidden


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (in_a_thread, "another thread"),
        (seeds_directly, "generator"),
        (forgiving, "another thread"),
        (lambda _, x: scripted(x), "script function"),
        (lambda _, x: torch.vmap(torch.sin)(x), "torch.func"),
    ],
)
def test_a_call_that_can_be_neither_stops_and_is_eager_from_the_next_start_on(
    root, outcome, tmp_path, monkeypatch, edit, reason
):
    monkeypatch.setattr("threading.active_count", lambda: 1)  # pytest has threads of its own
    copy = shutil.copytree(root, tmp_path / "copy")
    with pytest.raises(flatstep.FlatstepError, match=f"{reason}.*Start the script again"):
        outcome(training(edit), copy)
    with pytest.warns(UserWarning, match="An earlier run has stopped"):
        found, counts = outcome(training(edit), copy)
    assert found == outcome(training(edit))[0] and counts.flat == 0


def test_a_call_that_ran_eagerly_keeps_nothing_of_the_script_alive(root):
    def step(edit):
        model.edit = edit
        (output := model(torch.randn(3, 4))).square().mean().backward()
        return weakref.ref(output)

    model = flatstep.attach(Editable(), root=root)
    gc.disable()
    try:
        with pytest.warns(UserWarning, match="clamp"):
            outputs = list(map(step, [None] * 4 + [EDITS["calls Tensor.clamp"]] * 8 + [None] * 4))
    finally:
        gc.enable()
    assert [output() for output in outputs] == [None] * 16


class Pooling(nn.Module):
    """Its second output is never used. With `saves_memory` it has no tape."""

    def __init__(self, saves_memory=False):
        super().__init__()
        self.trunk, self.pooler, self.saves_memory = nn.Linear(4, 4), nn.Linear(4, 4), saves_memory
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        hidden = checkpoint(self.trunk, x * 2, use_reentrant=False) if self.saves_memory else self.trunk(x * 2)
        hidden = (hidden + self.shift).tanh()
        return hidden.square().mean(), self.pooler(hidden)


def test_an_output_that_gets_no_gradient_keeps_no_call_alive_and_calls_no_hook(three_commands):
    def train(prepare):
        model = prepare(Pooling())
        for step in range(1, STEPS + 1):
            if step == STEPS:
                model.pooler.bias.register_hook(torch.neg)
            with torch.inference_mode():
                x = torch.randn(3, 4)
            loss, pooled = model(x)
            pooled.register_hook(torch.neg)
            loss.backward()
            assert getattr(loss.grad_fn, "call", None) is None
        return [model]

    with pytest.warns(UserWarning, match="pooler.bias has a hook, and gets no gradient"):
        assert three_commands(train).flat == STEPS - 1


def test_two_checked_calls_without_a_tape_in_one_backward_pass(three_commands):
    def train(prepare):
        model = prepare(Pooling(saves_memory=True))
        for _ in range(5):
            (model(torch.randn(3, 4))[0] + model(torch.randn(3, 4))[0]).backward()
        return [model]

    assert three_commands(train).flat == 10


def test_a_batch_that_is_refilled_before_an_unusual_backward_pass(three_commands):
    def train(prepare):
        model = prepare(nn.Sequential(nn.Tanh(), nn.Linear(4, 2)))
        for step in range(1, ODD + 1):
            output = model(x := torch.randn(3, 4))
            x.normal_()
            (output.sum() if step == ODD else output.square().mean()).backward()
        return [model]

    with pytest.warns(UserWarning, match="sends gradients into"):
        assert three_commands(train).flat == ODD - 1


class Framing(nn.Linear):
    def __init__(self):
        super().__init__(8, 4)

    def forward(self, wave):
        return super().forward(wave.as_strided((7, 8), (4, 1), wave.storage_offset()))


@pytest.mark.parametrize(
    ("odd", "reason"), [(lambda: torch.randn(48)[16:], "as_strided"), (lambda: torch.randn(32)._neg_view(), "plain")]
)
def test_an_arguments_offset_and_lazy_sign_count(three_commands, odd, reason):
    with pytest.warns(UserWarning, match=reason):
        counts = three_commands(training(None, net=Framing, batch=lambda n: odd() if n == STEPS else torch.randn(32)))
    assert (counts.flat, counts.eager) == (STEPS - 1, 1)


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        self.centre.add_(1)
        return super().forward(x * 2 - self.centre)


def test_a_buffer_that_comes_to_share_its_memory_is_noticed(three_commands):
    def train(prepare):
        model = prepare(Centred())
        for step in range(1, 8):
            model(model.centre.view(4) if step == 7 else torch.randn(4)).square().mean().backward()
        return [model]

    with pytest.warns(UserWarning, match="shares its memory"):
        assert three_commands(train).flat == 6


class Windowed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        scores = super().forward(x).tanh() * self.gain
        return (scores.clamp(max=30) if len(x) > 20 else scores) / len(x)


@pytest.mark.slow
def test_a_branch_on_a_size_that_changes_no_bit_until_later(three_commands):
    def train(prepare):
        model = prepare(Windowed())
        for step, length in enumerate([12, 9, 12, 14, 23, 9, 14, 12, 23]):
            model.gain.data.fill_(100 if step == 8 else 1)
            model(torch.randn(length, 4)).square().mean().backward()
        model.gain.data.fill_(1)
        return [model]

    with pytest.warns(UserWarning, match="calls Tensor.clamp"):
        assert three_commands(train).flat == 7


class Damped(torch.autograd.Function):
    factor = 0.5
    forward = staticmethod(lambda _, x: x * 0.5)
    backward = staticmethod(lambda _, grad: grad.mul_(Damped.factor))


class Damping(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        return Damped.apply(super().forward(x))


def test_a_backward_pass_that_reads_state_and_writes_to_its_gradient(three_commands, monkeypatch):
    def batch(step):
        monkeypatch.setattr(Damped, "factor", 0.25 if step == STEPS else 0.5)
        return torch.randn(3, 4)

    def recorded_with_the_first_factor(prepare):
        try:
            return training(None, net=Damping, batch=batch)(prepare)
        finally:
            Damped.factor = 0.5

    with pytest.warns(UserWarning, match="Damped.factor is 0.25"):
        assert three_commands(recorded_with_the_first_factor).flat == STEPS - 1


class Checkpointed(nn.Linear):
    def forward(self, x):
        self.positions = torch.arange(4.0)
        return checkpoint(super().forward, x + self.positions, use_reentrant=False)


def test_a_model_without_a_tape_may_assign_the_same_tensor_in_each_call(three_commands):
    assert three_commands(training(None, at=(), net=lambda: Checkpointed(4, 2))).flat == STEPS
