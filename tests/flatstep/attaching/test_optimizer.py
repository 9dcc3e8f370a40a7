"""Whatever a script does with an attached optimizer, it gets torch's bits, and `counts` says which path gave them."""

import copy
import gc
import io
import shutil
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.dlpack import to_dlpack

import flatstep
from agent.proposers.built_in import run_rewrite
from bench.gate import Gate, open_gate
from bench.options import GateOptions
from flatstep.files.rank_files import split_header
from flatstep.training.runtime.flat_step import import_rank_file
from flatten.jobs.drawn_update import DrawnUpdate
from tests.updates import CPU, baseline, update_of

STEPS = 8
UNCHECKED = 7  # this step is flat and is not compared with torch's


class Script:
    """nanoGPT's order of calls. Methods are replaced to vary it."""

    def __init__(self, prepare, **options):
        self.model = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3))
        self.temperature = nn.Parameter(torch.ones(()))
        weights, biases = ([x for x in self.model.parameters() if x.dim() == dim] for dim in (2, 1))
        self.optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}], **options)
        self.scheduler = OneCycleLR(self.optimizer, 0.1, total_steps=20)
        self.scaler, self.kept = torch.GradScaler("cpu", 3.0), []
        prepare(self.model, self.optimizer)

    def backward(self):
        self.scaler.scale(self.model(torch.randn(4, 5)).square().sum() * self.temperature).backward()

    def clip(self):
        self.kept.append(clip_grad_norm_(self.model.parameters(), 0.5))

    def step(self, before=None, unscaled=None, clipped=None):
        self.optimizer.zero_grad()
        self.backward()
        self.kept.append(before and before(self))
        self.scaler.unscale_(self.optimizer)
        self.kept.append(unscaled and unscaled(self))
        self.clip()
        self.kept.append(clipped and clipped(self))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()

    @property
    def weight(self):
        return self.model[0].weight

    @property
    def grads(self):
        return [param.grad for param in self.model.parameters()]


@pytest.fixture(scope="module")
def train(outcome):
    """The bytes of all that a script ends with, and the script. `odd` is passed to its unchecked step."""

    def train(root=None, options=(), **odd):
        scripts = []

        def run(prepare):
            scripts.append(script := Script(prepare if root else lambda *_: None, **dict(options)))
            for number in range(1, STEPS + 1):
                script.step(**odd if number == UNCHECKED else {})
            return script.model, script.kept, script.optimizer.state_dict()["state"], script.temperature

        return outcome(run, root)[0], scripts[0]

    return train


@pytest.fixture(scope="module")
def root(tmp_path_factory, train, optimize, open_session):
    root, threads = tmp_path_factory.mktemp("optimizer"), torch.get_num_threads()
    torch.set_num_threads(1)
    assert train(root)[0] == train()[0], "recording has changed the result"
    torch.set_num_threads(threads)
    optimize(root)
    with open_session("cpu", root) as session:
        files = session.read(session.stored.optimized)
        files.carry_over(split_header(run_rewrite(session, files, "fuse_update", {}))[1]).write(
            session.stored.optimized
        )
    return root


@pytest.fixture
def copied(root, tmp_path):
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    return tmp_path


def spoil(root, right, wrong):
    (file,) = root.glob("targets/cpu/optimized_models/*_rank0.py")
    assert right in file.read_text()
    file.write_text(file.read_text().replace(right, wrong))


def test_all_steps_but_the_first_are_flat_and_torch_is_left_as_it_is(root, train, monkeypatch, recwarn):
    expected = train()[0]
    monkeypatch.setenv("FLATSTEP", "strict")
    found, script = train(root)
    counts = flatstep.counts(script.optimizer)
    assert found == expected and (counts.flat, counts.eager) == (STEPS - 1, 1) and not recwarn
    for function in (nn.utils.clip_grad._get_total_norm, torch.GradScaler._unscale_grads_):
        assert Path(function.__code__.co_filename).is_relative_to(Path(torch.__file__).parent)


def saved(script):
    torch.save(script.grads, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def hook(script):
    script.optimizer.register_step_pre_hook(lambda *_: script.kept.append(script.weight.grad.clone()))
    script.optimizer.register_step_post_hook(lambda *_: script.kept.append(script.weight.detach().clone()))


def overflow(script):
    script.weight.grad[0, 0] = torch.inf


def keep(grad, script):
    script.early = grad(script)


def reload(script):
    script.optimizer.load_state_dict(copy.deepcopy(script.optimizer.state_dict()))


def doubled(grad):
    return grad * 2


def first_grad(model):
    return model[0].weight.grad * 2


def clip_in_inference_mode(script):
    with torch.inference_mode():
        script.clip()
    script.backward()


def as_data(script):
    (other := torch.empty(0)).data = script.weight.grad
    return other + 1


def cast_and_back(script):
    script.model.double().float()


ODD_STEPS = {
    "a gradient as another tensor's data": {"clipped": as_data},
    "a gradient as a parameter": {"clipped": lambda script: nn.Parameter(script.weight.grad).detach().clone()},
    "a capsule": {"clipped": lambda script: torch.from_dlpack(to_dlpack(script.weight.grad)).clone()},
    "casting the model": {"clipped": cast_and_back},
    "reading": {"clipped": lambda script: script.weight.grad.clone()},
    "reading through numpy": {"clipped": lambda script: torch.from_numpy(script.weight.grad.numpy().copy())},
    "reading past __torch_function__": {"clipped": lambda script: torch.tensor(script.weight.grad)},
    "saving": {"clipped": saved},
    "another norm": {"clipped": lambda script: nn.utils.get_total_norm(script.grads)},
    "clipping twice": {"clipped": Script.clip},
    "clipping by value": {"unscaled": lambda script: nn.utils.clip_grad_value_(script.model.parameters(), 0.1)},
    "clipping a part": {"unscaled": lambda script: clip_grad_norm_(script.model[0].parameters(), 0.1)},
    "clipping by the largest": {"unscaled": lambda script: clip_grad_norm_(script.model.parameters(), 0.1, "inf")},
    "clipping before unscaling": {"before": Script.clip},
    "writing through .data": {"unscaled": lambda script: script.weight.grad.data.mul_(3).clone()},
    "a new gradient": {"clipped": lambda script: setattr(script.weight, "grad", torch.ones(9, 5))},
    "one more backward pass": {"clipped": Script.backward},
    "holding a gradient": {"before": partial(keep, lambda x: x.weight.grad), "clipped": lambda x: x.early.clone()},
    "holding a view": {"before": partial(keep, lambda x: x.weight.grad[1]), "clipped": lambda x: x.early.clone()},
    "holding all gradients": {"clipped": lambda script: script.grads},
    "a compiled reader": {"clipped": lambda script: torch.compile(doubled, backend="aot_eager")(script.weight.grad)},
    "a compiled reader of .grad": {
        "clipped": lambda script: torch.compile(first_grad, backend="aot_eager")(script.model)
    },
    "reading through DLPack": {"clipped": lambda script: torch.from_dlpack(script.weight.grad).clone()},
    "clipping in inference mode": {"before": clip_in_inference_mode},
    "hooks": {"before": hook},
    "a state that is loaded": {"clipped": reload},
    "a parameter of the loss": {"clipped": lambda x: x.optimizer.param_groups[1]["params"].append(x.temperature)},
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("odd", ODD_STEPS.values(), ids=ODD_STEPS)
def test_what_a_script_does_between_backward_and_step(root, train, odd):
    found, script = train(root, **odd)
    assert found == train(**odd)[0] and flatstep.counts(script.optimizer).flat == STEPS - 1


def test_what_a_cuda_graph_captures_is_torchs(root, train, monkeypatch):
    script = train(root)[1]
    script.optimizer.zero_grad()
    script.backward()
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    script.optimizer.step()
    assert flatstep.counts(script.optimizer).flat == STEPS - 1


def test_the_scaler_skips_a_step_that_overflows(root, train):
    found, script = train(root, before=overflow)
    assert found == train(before=overflow)[0]
    assert flatstep.counts(script.optimizer).flat == STEPS - 2 and script.scaler.get_scale() == 1.5


def transpose_state(script):
    state = script.optimizer.state[script.weight]
    state["exp_avg"] = state["exp_avg"].t().contiguous().t()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda script: setattr(script.weight, "grad", None), "Other parameters have a gradient"),
        (lambda script: script.optimizer.param_groups[1].update(weight_decay=0.1), "An option of the optimizer"),
        (lambda script: script.optimizer.param_groups[1].update(foreach=True), "An option of the optimizer"),
        (lambda script: script.optimizer.param_groups[0].update(eps=torch.tensor(1e-3)), "not a Python number"),
        (transpose_state, "`exp_avg` has another dtype, layout"),
        (lambda script: setattr(script.weight, "grad", torch._neg_view(script.weight.grad)), "`grads` has another"),
        (lambda script: setattr(script.weight, "grad", script.weight.data), "share memory"),
        (lambda script: setattr(script.model[0].bias, "grad", script.weight.grad.view(-1)[3:12]), "share memory"),
    ],
)
def test_a_step_that_the_file_was_not_proven_for_is_torchs(root, train, change, reason):
    with pytest.warns(UserWarning, match=reason):
        found, script = train(root, clipped=change)
    assert found == train(clipped=change)[0]
    assert any(reason in each for each in flatstep.counts(script.optimizer).reasons)


def test_an_update_marks_the_weights_as_changed(root, train):
    def stale(script):
        script.loss = script.weight.square().sum()

    script = train(root)[1]
    script.step()
    script.step(before=stale)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        script.loss.backward()


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        (
            "1 - beta1, beta2,",
            "1.0001 - beta1, beta2,",
            "in the optimizer's `params` .* update is wrong",
        ),
        ("param.numel()", "param.missing", "code for the optimizer failed"),
    ],
)
def test_a_check_in_training_retires_a_wrong_file(copied, train, right, wrong, reason):
    spoil(copied, right, wrong)
    with pytest.warns(UserWarning, match=reason):
        found, script = train(copied)
    assert found == train()[0] and flatstep.counts(script.optimizer).flat == 0


def test_other_optimizers_run_as_they_are_even_when_strict(root, train, monkeypatch, capsys):
    monkeypatch.setenv("FLATSTEP", "strict")
    assert train(root, options={"fused": True})[0] == train(options={"fused": True})[0]
    assert capsys.readouterr().err.count("The optimizer runs as it is. With fused=True") == 1
    model = nn.Linear(2, 2)
    flatstep.attach(model, optimizer := torch.optim.RMSprop(model.parameters()), root=root)
    assert "torch.optim.rmsprop.RMSprop" in capsys.readouterr().err and "_init_group" not in vars(optimizer)
    with pytest.raises(TypeError, match="Optimizer after the model, not a str"):
        flatstep.attach(model, "folder")


def test_a_second_optimizer_runs_as_it_is_even_when_strict(root, monkeypatch, capsys):
    monkeypatch.setenv("FLATSTEP", "strict")
    script = Script(partial(flatstep.attach, root=root))
    script.model.extra = nn.Parameter(torch.ones(2))
    flatstep.attach(script.model, second := torch.optim.SGD([script.model.extra], 0.5))
    script.model.extra.grad = torch.ones(2)
    second.step()
    assert script.model.extra.tolist() == [0.5, 0.5] and flatstep.counts(second).eager == 1
    assert "this model's file serves another one" in capsys.readouterr().err


def test_sgd_without_momentum_gets_no_state(tmp_path):
    side = DrawnUpdate(update := update_of("SGD", False, "float32", largest=9), CPU)
    side.load(import_rank_file(tmp_path / "m_rank0.py", baseline(update, tmp_path).encode()))
    side.draw(0)
    for param in (plain := side.optimizer.param_groups[0]["params"]):
        del side.optimizer.state[param]
    side.run()
    assert not any(param in side.optimizer.state for param in plain)


def test_a_copy_is_an_ordinary_optimizer_and_the_original_can_be_freed(root, train):
    script = train(root)[1]
    assert flatstep.counts(copy.deepcopy(script.optimizer)).flat == 0
    script.model.optimizer = script.optimizer  # as a trainer that is a module has it
    optimizer = weakref.ref(script.optimizer)
    del script
    gc.collect()
    assert optimizer() is None


def test_another_optimizer_is_told_how_to_get_a_file_and_the_loop_follows(copied, train, open_session, monkeypatch):
    options = {"amsgrad": True}
    with pytest.warns(UserWarning, match="FLATSTEP=record"):
        assert train(copied, options)[0] == train(None, options)[0]
    monkeypatch.setenv("FLATSTEP", "record")
    train(copied, options)
    with open_session("cpu", copied) as session:
        gate = open_gate(session, GateOptions(), may_restart=True)
    assert "amsgrad" in gate.manifest.update.groups[0].flags and list(copied.glob("targets/cpu/superseded/*/"))
    monkeypatch.setenv("FLATSTEP", "strict")
    assert flatstep.counts(train(copied, options)[1].optimizer).flat == STEPS - 1


@pytest.mark.slow
def test_the_gate_judges_the_update(root, open_session):
    with open_session("cpu", root) as session:
        gate, fused = Gate(session, GateOptions(promote_runs=1)), session.read(session.stored.optimized)

        def judge(right, wrong):
            assert right in fused.sources[0]
            return gate.judge(fused, fused.carry_over(fused.sources[0].replace(right, wrong)))

        result = gate.judge(session.read(session.stored.flattened), fused)
        assert result.verdict in ("faster", "inconclusive", "slower"), result.feedback
        result = judge("-0.5f < s && s < 0.5f ?", "true ?")
        assert result.verdict == "mismatch" and "optimizer's exp_avg of" in result.feedback, result.feedback
        result = judge("from ? load((const T*)from + at, end - at)", "from ? load((const T*)from + at)")
        assert result.verdict == "crash" and "A kernel reads" in result.feedback, result.feedback
        early = "x = torch.ones(1); work = torch.distributed.all_reduce(x, async_op=True); x.sum(); work.wait()"
        result = judge("\ndef update(", f"\ndef update(*given):\n    {early}\n    inner(*given)\n\n\ndef inner(")
        assert result.verdict == "mismatch" and "may still be writing" in result.feedback, result.feedback
