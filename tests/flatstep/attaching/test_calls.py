"""Whatever a script does with an attached model, it gets eager's bits, and `counts` says which path gave them."""

import copy
import io
import json
import pickle
import shutil
import warnings
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import flatstep
from tests.flatstep.attaching.nets import Choosy, Tied, tokens

AUTOCAST = partial(torch.autocast, "cpu", torch.bfloat16)


def plain(model, casting):
    with casting():
        loss = model(tokens())["loss"]
    loss.backward()


def training(call, casting=nullcontext, calls=7):
    """Calls 3, 5, 6 and 7 are not checked against eager."""

    def train(prepare):
        model = prepare(Tied())
        optimizer, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
        for number in range(1, calls + 1):
            kept.append((call if number in (3, 4) else plain)(model, casting))
            if number % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        return model, kept

    return train


@pytest.fixture(scope="module")
def roots(tmp_path_factory, outcome, optimize):
    found, threads = {}, torch.get_num_threads()
    torch.set_num_threads(1)
    for casting in (nullcontext, AUTOCAST):
        outcome(training(plain, casting), root := tmp_path_factory.mktemp("root"))
        optimize(root, rewrite=casting is nullcontext)
        found[casting] = root
    torch.set_num_threads(threads)
    return found


@pytest.fixture
def root(roots, tmp_path):
    shutil.copytree(roots[nullcontext] / "targets", tmp_path / "targets")
    return tmp_path


def two_calls_in_one_autocast(model, casting):
    with casting():
        loss = model(tokens())["loss"] * 0.7 + model(tokens())["loss"]
    loss.backward()


def two_calls_apart(model, casting):
    losses = [casting()(model)(tokens())["loss"] if casting is AUTOCAST else model(tokens())["loss"] for _ in range(3)]
    (losses[0] + losses[2] / 3).backward()


def weights_used_outside(model, casting):
    with casting():
        loss = model(tokens())["loss"] + model.blocks[0](model.table.weight).sum() + model.table.weight.norm()
    loss.backward()


def retained(model, casting):
    with casting():
        loss = model(tokens())["loss"]
    loss.backward(retain_graph=True)
    (loss * 0.3).backward()


def written_outputs(model, casting):
    with casting():
        outputs = model(tokens())
    outputs["loss"] /= 3
    outputs["logits"].mul_(2)
    outputs["loss"].backward()
    return outputs["logits"], outputs["best"]


def hooks_outside(model, casting):
    seen = []
    with (
        model.table.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01)),
        model.norm.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone())),
        model.register_forward_hook(lambda _, __, outputs: seen.append(outputs["hidden"])),
    ):
        plain(model, casting)
    return seen


def some_gradients(model, casting):
    with casting():
        loss = model(tokens())["loss"]
    return torch.autograd.grad(loss, [model.table.weight, model.norm.weight])


def evaluation_in_between(model, casting):
    with casting():
        loss = model(tokens())["loss"]
    with torch.no_grad():
        found = model.eval()(tokens(3))["loss"]
    loss.backward()
    model.train()
    return found


def moved_and_back(model, casting):
    model.double().float()
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    plain(model, casting)


STILL_FLAT = [plain, two_calls_in_one_autocast, two_calls_apart, weights_used_outside, retained, written_outputs]
STILL_FLAT += [hooks_outside, some_gradients, evaluation_in_between, moved_and_back]


@pytest.mark.parametrize("casting", [nullcontext, AUTOCAST], ids=["float32", "autocast"])
@pytest.mark.parametrize("call", STILL_FLAT)
def test_the_call_stays_flat(roots, outcome, call, casting):
    found, counts = outcome(training(call, casting), roots[casting])
    assert found == outcome(training(call, casting))[0]
    assert counts.flat >= 7 and not counts.eager


def gradient_into_another_output(model, casting):
    with casting():
        outputs = model(tokens())
    (outputs["loss"] + outputs["hidden"].square().mean()).backward()


def backward_under_autocast(model, casting):
    with casting():
        loss = model(tokens())["loss"]
    with AUTOCAST():
        loss.backward()


def shorter_beside_a_flat_call(model, casting):
    with casting():
        loss = model(tokens())["loss"] + model(tokens(4))["loss"]
    loss.backward()


def other_dropout(model, casting):
    model.blocks[1][2].p = 0.5
    plain(model, casting)
    model.blocks[1][2].p = 0.2


def inner_hook(model, casting):
    with model.blocks[0].register_forward_hook(lambda _, __, x: x * 2):
        plain(model, casting)


def inside_a_checkpoint(model, casting):
    with casting():
        loss = checkpoint(model, tokens(), use_reentrant=False)["loss"]
    loss.backward()


def frozen(model, casting):
    model.norm.bias.requires_grad_(False)
    plain(model, casting)
    model.norm.bias.requires_grad_(True)


EAGER = {
    gradient_into_another_output: "sends gradients into `loss` .*, `hidden`",
    backward_under_autocast: "runs under autocast",
    shorter_beside_a_flat_call: r"`0` is i64\[4\] on cpu, and was i64\[6\]",
    other_dropout: r"model.blocks.1.2 \(nets.py, line \d+\) calls .*dropout.*p=0.5.*, where it called .*p=0.2",
    inner_hook: r"model.blocks.0 \(test_calls.py, line \d+\) calls Tensor.mul",
    inside_a_checkpoint: "inside a checkpoint",
    frozen: "requires_grad of norm.bias",
}


@pytest.mark.parametrize("casting", [nullcontext, AUTOCAST], ids=["float32", "autocast"])
@pytest.mark.parametrize("call", EAGER)
def test_the_call_runs_eagerly_and_says_why_once(roots, outcome, call, casting):
    with pytest.warns(UserWarning, match=EAGER[call]) as said:
        found, counts = outcome(training(call, casting), roots[casting])
    assert found == outcome(training(call, casting))[0]
    assert len(said) == 1 and counts.flat >= 2 and list(counts.reasons.values()) == [counts.eager]


@pytest.mark.parametrize("calls_before", [0, 2], ids=["checked", "unchecked"])
def test_what_eager_refuses_is_refused(root, calls_before):
    model = flatstep.attach(Tied(), root=root)
    for _ in range(calls_before):
        plain(model, nullcontext)
    (loss := model(tokens())["loss"]).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    for tensor in (lambda outputs: outputs["hidden"], lambda _: model.table.weight):
        outputs = model(tokens())
        tensor(outputs).detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            outputs["loss"].backward()
    assert not flatstep.counts(model).eager


def test_a_copy_and_a_pickle_are_ordinary_models(root):
    model = flatstep.attach(Tied(), root=root)
    plain(model, nullcontext)
    assert type(model) is Tied and list(model.state_dict()) == list(Tied().state_dict())
    assert flatstep.attach(model, root=root) is model and b"flatten" not in pickle.dumps(model).replace(
        b"tests.flatten", b""
    )
    torch.save(model, file := io.BytesIO())
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        model.zero_grad()
        plain(twin, nullcontext)
        assert twin.table.weight.grad is not None and model.table.weight.grad is None
        assert flatstep.counts(twin).flat == 0
        plain(flatstep.attach(twin, root=root), nullcontext)
        assert flatstep.counts(twin).flat == 1
    assert flatstep.counts(model).flat == 1
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_a_call_keeps_no_more_memory_than_eager_and_none_after_its_backward(roots):
    def kept_bytes(model):
        for _ in range(4):
            plain(model, nullcontext)
        with torch.profiler.profile(profile_memory=True) as profile:
            outputs = model(tokens())
        return sum(event.self_cpu_memory_usage for event in profile.events()), outputs

    model = flatstep.attach(Tied(), root=roots[nullcontext])
    ours, outputs = kept_bytes(model)
    assert ours - torch.get_rng_state().nbytes - 256 <= kept_bytes(Tied())[0]  # besides what repeating it needs
    call = weakref.ref(outputs["loss"].grad_fn.call)
    outputs["loss"].backward()
    assert call() is None


def edit(root, name, old, new):
    file = root / "targets/cpu/optimized_models" / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


DAMAGE = {
    "differs from eager in output loss": ("tied_rank0.py", 'outputs["loss"] = ', 'outputs["loss"] = 1 + '),
    "differs from eager in gradient of norm.bias": (
        "tied_rank0.py",
        'grads["norm.bias"] = ',
        'grads["norm.bias"] = 1 + ',
    ),
    "conflict marker": ("tied_rank0.py", "def step", "<<<<<<< HEAD\n=======\n>>>>>>> theirs\ndef step"),
    "other hardware": ("tied_manifest.json", '"device": "', '"device": "Another '),
    "lacks the key params": ("tied_manifest.json", '"params"', '"other"'),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_file_that_cannot_serve_leaves_the_script_as_it_was(root, outcome, reason):
    edit(root, *DAMAGE[reason])
    with pytest.warns(UserWarning, match=reason):
        found, counts = outcome(training(plain), root)
    assert found == outcome(training(plain))[0]
    assert (counts.flat, counts.eager, len(counts.reasons)) == (0, 7, 1)


def test_a_changed_model_is_recorded_beside_the_old_one(root, outcome, optimize, capsys):
    def train(prepare):
        return training(plain)(lambda model: prepare(model.double()))

    with pytest.warns(UserWarning, match="table.weight is f64"):
        outcome(train, root)
    assert f"flatstep loop --target cpu --name tied_2 --root {root}\n" in capsys.readouterr().err
    optimize(root, name="tied_2")
    assert outcome(train, root)[1].flat == outcome(training(plain), root)[1].flat == 7


def test_off_strict_and_record(root, outcome, monkeypatch):
    monkeypatch.setenv("FLATSTEP", "Off ")
    assert vars(flatstep.attach(Tied(), root=root)).keys() == vars(Tied()).keys()
    monkeypatch.setenv("FLATSTEP", "strict")
    assert outcome(training(evaluation_in_between), root)[1].flat == 7
    with pytest.raises(flatstep.FlatstepError, match=r"strict.*model.blocks.1.2 .*p=0.5"):
        outcome(training(other_dropout), root)
    monkeypatch.setenv("FLATSTEP", "record")
    shutil.rmtree(root / "targets/cpu/recordings")
    assert outcome(training(plain), root)[1].reasons == {"FLATSTEP is record.": 7}
    assert json.loads((root / "targets/cpu/recordings/tied/recording.json").read_text())["format"] == 2
    monkeypatch.setenv("FLATSTEP", "stict")
    with pytest.raises(flatstep.FlatstepError, match="takes on, off, strict or record"):
        flatstep.attach(Tied())


def test_the_same_file_serves_load_step(root, outcome):
    def train(_):
        model = Tied()
        step = flatstep.load_step("cpu", model, root=root)
        return model, [step((tokens(),)) for _ in range(3)]

    def eager(_):
        model, losses = Tied(), []
        for _ in range(3):
            losses.append(model(tokens())["loss"])
            losses[-1].backward()
        return model, losses

    found, expected = outcome(train)[0], outcome(eager)[0]
    assert found == expected


def test_arguments_that_need_gradients_and_odd_strides(three_commands):
    def train(prepare):
        before, model = nn.Linear(4, 8), prepare(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
        for _ in range(3):
            x = before(torch.randn(2, 6, 4))
            (model(x[:, 1:]).sum() + x.square().mean()).backward()
        return model, before.weight.grad

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert three_commands(train).flat == 3


@pytest.mark.parametrize(("good_calls", "most_tries"), [(0, 2), (2, 14)])
def test_a_file_that_keeps_stopping_is_tried_ever_more_rarely(root, good_calls, most_tries):
    head = "def forward(weights, batch):\n"
    body = f"    if next(TRIES) >= {good_calls}:\n        torch.ones(1).tan()\n        raise ValueError('no')\n"
    edit(
        root, "tied_rank0.py", "@torch.no_grad()\n" + head, f"TRIES = iter(range(999))\n@torch.no_grad()\n{head}{body}"
    )
    model = flatstep.attach(Tied(), root=root)
    with pytest.warns(UserWarning, match="has stopped: no"), torch.profiler.profile() as profile:
        for _ in range(100):
            plain(model, nullcontext)
    tries = [event for event in profile.events() if event.name == "aten::tan"]
    assert flatstep.counts(model).eager == 100 - good_calls and 0 < len(tries) <= most_tries


STOPPING = """
expect, TRIES, plain_backward = None, iter(range(99)), backward
def backward(*inputs):
    if next(TRIES) < {good_calls}:
        return plain_backward(*inputs)
    torch.rand(1)
    raise ValueError("no")
"""


@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_backward_half_that_stops_is_made_eagerly(root, outcome, good_calls):
    file = root / "targets/cpu/optimized_models/tied_rank0.py"
    file.write_text(file.read_text() + STOPPING.format(good_calls=good_calls))
    with pytest.warns(UserWarning, match="has stopped: no"):
        assert outcome(training(plain), root)[0] == outcome(training(plain))[0]


def test_a_parametrized_model_that_chooses_its_attention_backend(three_commands):
    def train(prepare):
        model = prepare(Choosy())
        for backend in (*[SDPBackend.MATH] * 4, SDPBackend.FLASH_ATTENTION):
            model.backends[0] = backend
            model(torch.randn(2, 2, 3, 4)).square().mean().backward()
        return [model]

    with pytest.warns(
        UserWarning, match="with efficient attention False, cuDNN attention False, math attention False, where"
    ):
        assert three_commands(train).flat == 4


def test_a_backend_that_is_chosen_for_the_forward_pass_alone(three_commands):
    def train(prepare):
        model = prepare(nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True))
        for number in range(6):
            with sdpa_kernel(SDPBackend.MATH):
                y = model(torch.randn(2, 3, 8))
            (y.sum() if number == 4 else y.square().mean()).backward()
        return [model]

    with pytest.warns(UserWarning, match="sends gradients into"):
        assert three_commands(train).flat == 5


def test_a_recurrent_layer(three_commands):
    def train(prepare):
        model = prepare(nn.LSTM(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(6):
            model(torch.randn(3, 2, 4))[1][0].square().mean().backward()
            optimizer.step()
        return [model]

    assert three_commands(train).flat == 6


def test_an_edit_that_changes_only_the_gradients_is_found_before_it_matters(root, outcome, monkeypatch):
    def forward(self, tokens):
        outputs = Tied.unedited(self, tokens)
        return outputs | {"loss": outputs["loss"] + (self.norm.bias - self.norm.bias.detach()).sum()}

    monkeypatch.setattr(Tied, "unedited", Tied.forward, raising=False)
    monkeypatch.setattr(Tied, "forward", forward)
    with pytest.warns(UserWarning, match="calls Tensor.detach"):
        assert outcome(training(plain), root)[0] == outcome(training(plain))[0]
