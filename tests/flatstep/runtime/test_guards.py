"""Train beside eager, change something at the third call, which no check repeats, and compare raw bytes."""

import json
import re
import shutil
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from flatten import FlatstepError, load_step
from flatten.control.baseline import flatten
from tests import hard_steps

LINE = r"hard_steps.py, line \d+"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It has a copy of the workloads' file, while the models that train come from the one that is imported here."""
    shutil.copy(hard_steps.__file__, root := tmp_path_factory.mktemp("root"))
    return root


@pytest.fixture(scope="module")
def loaded(open_session, root):
    def loaded(name, **options):
        if not list(root.glob(f"targets/cpu/*/{name}_rank0.py")):
            with open_session("cpu", root, model=f"{root}/hard_steps.py:{name}", name=name) as session:
                flatten(session)
        work = build(name)
        return work, load_step("cpu", work.model, root=root, name=name, **options)

    return loaded


def build(name):
    torch.manual_seed(0)
    return getattr(hard_steps, name)()


def train(work, step=None, change=None):
    """The bytes after each call, and the warnings."""

    def eager(batch):
        (loss := work.loss(work.model, batch)).backward()
        return loss

    found = []
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        for call in range(1, 7):
            batch = work.batch(torch.manual_seed(call))
            if change and call in (3, 5):
                change(work.model, batch, patch)
            loss = (step or eager)(batch)
            grads = [param.grad for param in work.model.parameters() if param.grad is not None]
            tensors = [loss, torch.get_rng_state(), *work.model.state_dict().values(), *grads]
            found.append([tensor.detach().numpy().tobytes() for tensor in tensors])
    return found, [str(each.message) for each in caught]


def second_entry(*values):
    return lambda model, batch, patch: batch[1].copy_(torch.tensor(values))


def setting(path, value):
    owner, _, name = path.rpartition(".")
    return lambda model, batch, patch: setattr(model.get_submodule(owner), name, value)


def ones(kind):
    return kind(torch.ones(4))


def doubled(*arguments):
    return arguments[-1] * 2


def hook_on_accumulator(model, batch, patch):
    def halve(*_):
        model[0].bias.grad.div_(2)

    model.kept = torch.autograd.graph.get_gradient_edge(model[0].bias).node
    if not hasattr(model, "handle"):
        model.handle = model.kept.register_hook(halve)


def identity(x, **_):
    return x


def rewrite_file(model, batch, patch):
    model.file.write_text("2")


def scale_class_weights(model, batch, patch):
    patch.setitem(hard_steps.CRITERION._buffers, "weight", torch.arange(1.0, 5))


STILL_FLAT = {
    "average_moved_twice": None,
    "average_read_by_loss": None,
    "hook_fills_dict": None,
    "isinstance_in_loss": None,
    "gradient_hook": None,
    "data_assignment": None,
    "one_hot_missing_class": lambda model, batch, patch: batch[1].clamp_(min=1),
    "item_count": lambda model, batch, patch: batch[1][:2].fill_(-100),
    "mask_all_true": lambda model, batch, patch: batch[1][:2].fill_(-100),
    "ctc_lengths": second_entry(3, 5),
    "repeat_counts": second_entry(1, 3),
    "settings": setting("0.notes", "no step reads this"),
}


@pytest.mark.parametrize("name", STILL_FLAT)
def test_the_flat_step_serves_every_call(loaded, name):
    assert train(*loaded(name), STILL_FLAT[name]) == (train(build(name), None, STILL_FLAT[name])[0], [])


EAGER_LATER = {
    "packed lengths": ("packed_lengths", second_entry(6, 3, 3), LINE),
    "split points": ("split_points", second_entry(1, 5), LINE),
    "sizes": ("sizes_from_tensors", second_entry(1, 5), LINE),
    "branch": ("branch_after_dropout", lambda model, x, patch: x.add_(1000), LINE),
    "dropout": ("changed_number", setting("1.p", 0.5), r"model.1.p is 0.5, and was 0.1"),
    "plain tensor": ("changed_tensor", lambda model, x, patch: model.emphasis.data.fill_(3), "model.emphasis"),
    "new tensor": ("changed_tensor", setting("emphasis", torch.zeros(4)), "model.emphasis"),
    "dict entry": ("settings", lambda model, x, patch: model[0].scaling.update(default=3), r"scaling\['default'\]"),
    "config": ("settings", lambda model, x, patch: setattr(model[0].config, "cap", 0.1), "model.0.config.cap"),
    "slot": ("settings", lambda model, x, patch: setattr(model[0].options, "floor", 0.1), "model.0.options.floor"),
    "array": ("settings", lambda model, x, patch: model[0].table.fill(2), "model.0.table"),
    "numpy number": ("settings", setting("0.rate", numpy.float32(2)), "model.0.rate"),
    "function": ("settings", setting("0.activation", torch.relu), "model.0.activation is relu"),
    "new attribute": ("settings", setting("0.shift", 1.0), "model.0.shift"),
    "new parameter": ("settings", lambda model, x, patch: setattr(model[0], "shift", ones(nn.Parameter)), "0.shift"),
    "new buffer": ("settings", lambda model, x, patch: setattr(model[0], "shift", ones(nn.Buffer)), "0.shift"),
    "bias": ("without_bias", lambda model, x, patch: setattr(model, "bias", ones(nn.Parameter)), "model.bias"),
    "shadowed attribute": ("settings", setting("0.gain", 3.0), "model.0.gain"),
    "momentum": ("settings", setting("1.momentum", 0.5), "model.1.momentum"),
    "class attribute": ("settings", lambda model, x, patch: patch.setattr(hard_steps.Adapter, "gain", 3), "gain"),
    "global": ("settings", lambda model, x, patch: patch.setattr(hard_steps, "TEMPERATURE", 3), "TEMPERATURE"),
    "eval": ("settings", lambda model, x, patch: model[1].eval(), "model.1 in train mode"),
    "frozen": ("settings", lambda model, x, patch: model[0].bias.requires_grad_(False), "requires_grad of 0.bias"),
    "hook": ("late_hook", lambda model, x, patch: model[0].register_forward_hook(doubled), "forward hook of model.0"),
    "gradient hook": (
        "late_hook",
        lambda model, x, patch: model[0].bias.register_hook(doubled),
        "hook of model.0.bias",
    ),
    "unregistered hook": (
        "late_hook",
        lambda model, x, patch: model[0]._forward_hooks.update({-1: doubled}),
        "forward hook of model.0",
    ),
    "table of hooks": ("late_hook", setting("0._forward_hooks", {-1: doubled}), "forward hook of model.0"),
    "variable": ("surroundings", lambda model, x, patch: patch.setenv("HARD_STEP_GAIN", "2"), "HARD_STEP_GAIN"),
    "file": ("surroundings", rewrite_file, "The file .*gain.txt"),
    "library": ("surroundings", lambda model, x, patch: patch.setattr(F, "gelu", identity), "functional.gelu"),
    "accumulation hook": ("late_hook", hook_on_accumulator, "accumulation hook of the autograd node of model.0.bias"),
    "removed hook": ("gradient_hook", lambda model, x, patch: model.weight._backward_hooks.clear(), "is none"),
    "module outside": ("weighted_classes", scale_class_weights, "CRITERION in .*weight"),
    "forward": ("late_hook", setting("1.forward", torch.sin), "forward that is set on model.1"),
    "class's forward": (
        "late_hook",
        lambda model, x, patch: patch.setattr(nn.Tanh, "forward", doubled),
        "Tanh.forward",
    ),
    "class": ("late_hook", setting("1.__class__", nn.Sigmoid), "model.1"),
    "submodule": ("late_hook", setting("1", nn.ReLU()), "submodule of the model has been replaced"),
}


@pytest.mark.parametrize(("name", "change", "cause"), EAGER_LATER.values(), ids=EAGER_LATER)
def test_a_call_that_the_trace_does_not_hold_for_runs_eagerly_and_says_why(loaded, name, change, cause):
    found, said = train(*loaded(name), change)
    assert found == train(build(name), None, change)[0]
    assert len(said) == 1 and re.search(cause, said[0]), said


def test_a_value_that_is_set_back_is_flat_again(loaded):
    work, step = loaded("settings", check=False)
    batch = work.batch(torch.default_generator)
    step(batch)
    work.model[2].p = 0.5
    with pytest.warns(UserWarning, match="model.2.p"):
        step(batch)
    work.model[2].p = 0.1
    step(batch)
    assert work.model[0].calls == 1


def test_an_older_file_is_not_trusted_with_split_points(loaded, root, tmp_path):
    work, _ = loaded("split_points")
    folder = shutil.copytree(root / "targets", tmp_path / "targets") / "cpu/optimized_models"
    shutil.copy(hard_steps.__file__, tmp_path)
    manifest, file = folder / "split_points_manifest.json", folder / "split_points_rank0.py"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"assumed": None, "written": None}))
    file.write_text(re.sub(r"(?m)^ +expect\(.*\n", "", file.read_text()))
    found, said = train(work, load_step("cpu", work.model, root=tmp_path, name="split_points"), second_entry(1, 5))
    assert found == train(build("split_points"), None, second_entry(1, 5))[0]
    assert len(said) == 1 and re.match(f"{LINE} reads values that this older rank file", said[0])


def test_pruning_is_named(loaded):
    with pytest.raises(FlatstepError, match="no longer has weight, as happens after pruning"):
        work, step = loaded("pruned_later")
        train(work, step, lambda model, x, patch: prune.l1_unstructured(model, "weight", 0.5))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("packed_varying_lengths", LINE),
        ("scale_shortcut", f"{LINE} reads a value that was True"),
        ("sparse_buffer", "buffer edges is a sparse tensor"),
        ("optimizer_in_backward", rf"parameter weight has a hook \({LINE}\)"),
        ("warm_up_counter", "The step changes model.calls, and its results depend on that"),
    ],
)
def test_what_cannot_be_guarded_is_refused_with_its_cause(loaded, name, message):
    with pytest.raises(FlatstepError, match=message):
        loaded(name)
