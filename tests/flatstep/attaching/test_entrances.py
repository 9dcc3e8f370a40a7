"""The ways in which scripts and libraries come into a model, and what they do to it on the way."""

import copy
import io
import pickle
from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flatstep
from flatstep import FlatstepError

pytestmark = pytest.mark.slow


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))


@pytest.mark.parametrize("enter", [lambda model: model, lambda model: model.forward], ids=["call", "forward"])
@pytest.mark.parametrize("bind", [MethodType, partial])
def test_a_forward_that_is_replaced_after_attach_is_served(three_commands, enter, bind):
    def train(prepare):
        earlier = (model := prepare(layers())).forward

        def with_loss(self, x, wants_loss=False):
            return self[2](self[0](x)).square().mean() if wants_loss else earlier(x)

        model.forward = bind(with_loss, model)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(10):
            optimizer.step()
            enter(model)(torch.randn(2, 4), wants_loss=True).backward()
            with torch.no_grad():
                last = enter(model)(torch.randn(2, 4))
        return model, last

    counts = three_commands(train)
    assert (counts.flat, counts.eager, counts.evaluations) == (9, 1, 10)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(4, 2), nn.Linear(4, 1)

    def judge(self, x):
        return self.actor(x).log_softmax(-1), self.critic(x)

    def learn(self):
        scores, value = self.judge(torch.randn(8, 4))
        (scores.mean() + value.square().mean()).backward()


class Policy(Agent):
    def forward(self, x):
        return self.actor(x)

    def judge(self, x):
        return self(x).log_softmax(-1), self.critic(x)


def test_the_methods_of_a_model_without_forward_are_found(three_commands):
    def train(prepare):
        model = prepare(Agent())
        for _ in range(10):
            model.learn()
        return (model,)

    counts = three_commands(train)
    assert (counts.flat, counts.eager) == (9, 1)


def test_a_named_method_is_served_beside_forward(three_commands):
    def train(prepare):
        model = prepare(Policy()) if not isinstance(prepare, partial) else prepare(Policy(), methods=["judge"])
        for _ in range(5):
            model.learn()
            model(torch.randn(8, 4)).sum().backward()
        return (model,)

    counts = three_commands(train)
    assert (counts.flat, counts.eager) == (10, 0)
    with pytest.raises(FlatstepError, match=r"no method 'jugde'.*judge"):
        flatstep.attach(Policy(), methods=["jugde"])


def test_each_frequent_kind_of_call_is_served_and_recorded_once(three_commands, outcome, tmp_path):
    def train(prepare):
        critic = prepare(layers())
        critic(torch.randn(4)).sum().backward()  # a rare one
        for _ in range(10):
            for needs_gradient in (True, False, False):
                critic(torch.randn(2, 4, requires_grad=needs_gradient)).mean().backward()
        return (critic,)

    outcome(train, tmp_path)
    with pytest.warns(UserWarning, match="Such calls run eagerly"):
        counts = three_commands(train)
    assert (counts.flat, counts.eager) == (30, 1) and len(list(tmp_path.glob("targets/cpu/*.toml"))) == 2


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)

    def forward(self, batch):
        batch["pooled"] = self.table(batch["ids"]).mean(1)
        return batch


def test_a_forward_may_add_to_its_dict(three_commands):
    def train(prepare):
        model = prepare(Encoder())
        for _ in range(6):
            left, right = ({"ids": torch.randint(20, (4, 6))} for _ in range(2))
            assert model(left) is left and model(right) is right
            (left["pooled"] @ right["pooled"].T).square().mean().backward()
        return model, left

    assert three_commands(train).eager == 0


class Checkpointing(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], self[0](x), use_reentrant=False)


class Counting(Checkpointing):
    def forward(self, x, longest, total):
        return super().forward(x) * (isinstance(longest, int) and total > 25)


@pytest.mark.filterwarnings("ignore:flatstep")
def test_a_count_may_change_if_the_model_does_not_use_it(three_commands):
    def train(prepare):
        model = prepare(Counting(nn.Linear(4, 4), layers()))
        for step in range(12):
            model(torch.randn(2, 4), 20 + step, total=30 if step < 10 else 20).sum().backward()
        return (model,)

    counts = three_commands(train)
    assert (counts.flat, counts.eager) == (10, 2)


class Scheduled(nn.Linear):
    def forward(self, x, step):
        (hidden := super().forward(x)).register_hook(lambda grad: grad * (step > 25))
        return hidden.tanh()


@pytest.mark.filterwarnings("ignore:flatstep")
def test_a_count_that_only_the_backward_pass_uses_may_not(three_commands):
    def train(prepare):
        model = prepare(Scheduled(4, 4))
        for step in [30] * 9 + [20] * 3:
            model(torch.randn(2, 4), step).sum().backward()
        return (model,)

    assert three_commands(train).flat == 9


def asks_for_a_gradient(module, inputs, output):
    output.requires_grad_(True)


@pytest.mark.filterwarnings("ignore:flatstep")
@pytest.mark.parametrize("is_harmless", [True, False])
@pytest.mark.parametrize("kind", [Checkpointing, nn.Sequential], ids=["under guards", "with a tape"])
def test_more_copies_of_a_hook_are_served_only_if_it_acts_once(three_commands, is_harmless, kind):
    def train(prepare):
        model = prepare(kind(nn.Embedding(16, 4).requires_grad_(False), layers()))
        for _ in range(8):
            model[0].register_forward_hook(asks_for_a_gradient if is_harmless else lambda module, inputs, x: x * 2)
            model(torch.randint(16, (4, 5))).square().mean().backward()
        return (model,)

    assert three_commands(train).flat == (8 if is_harmless else 1)


def test_what_the_script_has_set_on_the_model_stays(tmp_path):
    model = Policy()
    model.compile, model.judge = lambda: "its own", lambda x: "its own"
    flatstep.attach(model, root=tmp_path, methods=["judge"])
    assert model.compile() == model.judge(torch.ones(4)) == "its own"


def test_a_copy_that_shares_the_attributes_runs_on_its_own_weights(tmp_path):
    model = flatstep.attach(nn.Linear(4, 4), root=tmp_path)
    twin = nn.Linear.__new__(nn.Linear)
    twin.__dict__ = vars(model) | {"_parameters": {"weight": torch.zeros(4, 4), "bias": None}}
    assert not twin(torch.ones(4)).any() and model(torch.ones(4)).all()
    assert flatstep.counts(model).eager == 1


def test_a_forward_that_is_borrowed_runs_on_its_owner(tmp_path):
    model, x = flatstep.attach(nn.Sequential(layers(), nn.Tanh()), root=tmp_path), torch.randn(2, 4)
    model.forward = model[0].forward
    assert torch.equal(model(x), model[0](x))


def through_the_old_forward(model, x):
    return model.old_forward(x)


def test_a_copy_trains_itself_even_if_a_wrapper_holds_the_stand_in(tmp_path):
    model = nn.Linear(4, 4)
    model.forward = partial(nn.Linear.forward, model)
    model.old_forward = flatstep.attach(model, root=tmp_path).forward
    model.forward = partial(through_the_old_forward, model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(torch.ones(4)).sum().backward()
        assert twin.weight.grad is not None and model.weight.grad is None


@pytest.mark.parametrize("kind", [layers, Policy])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_torch_compile_gets_the_graphs_that_it_gets_without_the_line(tmp_path, kind, is_in_place):
    def graphs(model):
        torch.compiler.reset()
        found = []
        options = {
            "backend": lambda graph, _: found.append(len(graph.graph.nodes)) or graph,
            "fullgraph": not is_in_place,
        }
        (model.compile(**options) or model if is_in_place else torch.compile(model, **options))(torch.ones(2, 4))
        return found

    assert graphs(flatstep.attach(kind(), root=tmp_path)) == graphs(kind())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_traced_models_go_on_working(tmp_path):
    traced, x = flatstep.attach(torch.fx.symbolic_trace(layers()), root=tmp_path), torch.ones(4)
    assert torch.equal(pickle.loads(pickle.dumps(traced))(x), traced(x))
    assert flatstep.attach(torch.jit.trace(layers(), x), root=tmp_path)(x).shape == (1,)


def test_models_of_one_class_and_shape_are_recorded_apart(tmp_path):
    for activation in (nn.ReLU(), nn.Tanh()):
        flatstep.attach(nn.Sequential(nn.Linear(4, 4), activation), root=tmp_path)(torch.ones(4)).sum().backward()
    assert len(list(tmp_path.glob("targets/cpu/*.toml"))) == 2


def test_a_checkpoint_has_no_trace_of_the_line(tmp_path):
    model = nn.Linear(4, 4)
    before = set(vars(model))
    flatstep.attach(model, root=tmp_path)(torch.randn(2, 4)).sum().backward()
    assert b"flatstep" not in pickle.dumps(model)
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Linear]):
        assert set(vars(torch.load(io.BytesIO(file.getvalue())))) == before
