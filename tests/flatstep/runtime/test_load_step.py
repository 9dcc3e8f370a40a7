import copy
import json
import pickle
import shutil
from functools import partial

import pytest
import torch

from flatstep.training.runtime import training_step
from flatstep.workloads.step import as_flattened, eager_results
from flatten import FlatstepError, load_step, load_workload
from flatten.control.baseline import flatten
from tests.commands import workload


@pytest.fixture(scope="module")
def root(open_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    for name in ("stateful", "steady_branch", "partly_on_meta", "writes_to_its_batch"):
        ac = "full" if name == "writes_to_its_batch" else None
        with open_session("cpu", root, model=workload(name), name=name, ac=ac) as session:
            flatten(session)
    return root


@pytest.fixture
def loaded(root):
    def loaded(name="stateful", **options):
        work = load_workload("cpu", root=root, name=name)
        step = load_step("cpu", work.model, root=root, name=name, **options)
        return work, step, work.batch(torch.Generator().manual_seed(1))

    return loaded


def as_bytes(tensors):
    return [tensor.detach().flatten().view(torch.uint8).tolist() for tensor in tensors]


def test_training_with_the_step_gives_eagers_bytes(loaded):
    work, step, _ = loaded()
    twin = copy.deepcopy(work.model)

    def eager(batch, loss_scale):
        loss = work.loss(twin, batch)
        (loss * loss_scale).backward()
        return loss

    def train(model, step):
        torch.manual_seed(0)
        optimizer, generator, losses = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(0), []
        for _ in range(4):
            losses += [step(work.batch(generator), loss_scale=1 / 3) for _ in range(3)]
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        return as_bytes([*losses, *model.state_dict().values(), torch.get_rng_state()])

    assert train(work.model, step) == train(twin, eager)


def test_compute_returns_the_gradients_and_accumulates_none(loaded):
    work, step, batch = loaded("steady_branch")
    (expected := work.loss(work.model, batch)).backward()
    held = {name: param.grad.clone() for name, param in work.model.named_parameters()}
    for _ in range(3):  # the third call is not checked against eager
        loss, grads = eager_results(step.model, partial(step, batch))
        assert as_bytes([loss, *map(grads.get, held)]) == as_bytes([expected, *held.values()])
    assert as_bytes(param.grad for param in work.model.parameters()) == as_bytes(held.values())


def test_replaced_parameters_are_read(loaded):
    work, step, batch = loaded("steady_branch")
    step(batch)
    work.model.load_state_dict({key: value * 2 for key, value in work.model.state_dict().items()}, assign=True)
    assert as_bytes([step(batch)]) == as_bytes([work.loss(work.model, batch)])
    assert all(param.grad is not None for param in work.model.parameters())


def test_the_first_check_copes_with_a_written_batch_and_with_recomputed_statistics(loaded):
    work, step, batch = loaded("writes_to_its_batch")
    expected = batch["x"] / 3
    step(batch)
    assert torch.equal(batch["x"], expected) and work.model[1][0].num_batches_tracked == 2
    assert "forward" not in vars(work.model[1])


def test_a_model_from_the_meta_device_keeps_its_ties_and_its_real_weights(loaded):
    work, step, batch = loaded("partly_on_meta")
    model = work.model
    assert model.blocks[1].up.weight is model.blocks[0].up.weight and model.head.bias.tolist() == [7, 7]
    step(batch)
    model.blocks[1].up.weight = torch.nn.Parameter(model.blocks[0].up.weight.clone())
    with pytest.warns(UserWarning, match="no longer tied"):
        step(batch)


def test_a_batch_that_requires_grad_gets_one_from_eager(loaded):
    _, step, batch = loaded()
    step(batch)
    with pytest.warns(UserWarning, match="requires grad"):
        step(batch | {"x": (x := batch["x"].clone().requires_grad_())})
    assert x.grad is not None


def test_the_model_can_still_be_pickled(loaded):
    assert pickle.loads(pickle.dumps(loaded()[0].model))[1].num_features == 8


def test_loading_leaves_the_random_state_alone(loaded):
    before = torch.manual_seed(7).get_state()
    loaded()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_that_was_set_up_otherwise_fails_the_first_call_and_is_left_as_eager_leaves_it(loaded):
    work, step, batch = loaded()
    work.model[1].eps = 0.5
    twin = copy.deepcopy(work.model)
    torch.manual_seed(0)
    with pytest.raises(FlatstepError, match=r"differs from eager in loss.*model.1.eps is 0.5, and was 1e-05") as caught:
        step(batch)
    torch.manual_seed(0)
    work.loss(twin, batch).backward()
    found, expected = ([*each.buffers(), *(param.grad for param in each.parameters())] for each in (work.model, twin))
    assert as_bytes(found) == as_bytes(expected) and "deterministic" not in str(caught.value)


def test_wrappers_are_named(loaded, root):
    model = loaded()[0].model
    for wrapper, name in ((torch.compile(model), "torch.compile"), (torch.nn.DataParallel(model), "DataParallel")):
        with pytest.raises(FlatstepError, match=f"model is a {name} wrapper"):
            load_step("cpu", wrapper, root=root, name="stateful")


def test_autocast_that_starts_later_is_not_ignored(loaded):
    work, step, batch = loaded("steady_branch")
    step(batch)
    with torch.autocast("cpu"):
        with pytest.warns(UserWarning, match="under autocast"):
            found = step(batch)
        assert as_bytes([found]) == as_bytes([work.loss(work.model, batch)])


def test_what_was_not_traced_is_refused(loaded, root):
    work, step, batch = loaded()
    with pytest.raises(FlatstepError, match="flattened for a batch of"):
        step({"x": batch["x"]})
    with torch.autocast("cpu"), pytest.raises(FlatstepError, match="outside autocast"):
        step(batch)
    work.model[0].weight.data = work.model[0].weight.data.t().contiguous().t()
    with pytest.raises(FlatstepError, match=r"0.weight was f32\[8, 5\] on cpu"):
        step(batch)
    work.model.eval()
    with pytest.raises(FlatstepError, match=r"model.train\(\)"):
        step(batch)
    with pytest.raises(FlatstepError, match="not the model that was flattened"):
        load_step("cpu", torch.nn.Linear(2, 2), root=root, name="stateful")
    with pytest.raises(FlatstepError, match="several workloads"):
        load_step("cpu", work.model, root=root)


@pytest.mark.parametrize("check", [True, False])
def test_a_batch_of_another_shape_runs_eagerly_with_one_warning(loaded, check):
    work, step, batch = loaded(check=check)
    twin, batches = copy.deepcopy(work.model), [{key: x[:rows] for key, x in batch.items()} for rows in (2, 6, 3)]
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=r"f32\[6, 5\], not f32\[2, 5\]") as caught:
        found = [step(each, loss_scale=0.3) for each in batches]
    torch.manual_seed(0)
    expected = []
    for each in batches:
        expected.append(work.loss(twin, each))
        (expected[-1] * 0.3).backward()
    for results, model in ((found, work.model), (expected, twin)):
        results += [*(param.grad for param in model.parameters()), *model.buffers()]
    assert as_bytes(found) == as_bytes(expected) and [each.filename for each in caught] == [__file__]


@pytest.fixture
def checks(loaded, monkeypatch):
    """Trains for some calls, and gives those in which the eager step ran too."""

    def checks(calls, before=lambda call: None, in_eager=lambda call: None, **options):
        work, step, batch = loaded(**options)
        checked = []

        def noting(*arguments):
            checked.append(call)
            in_eager(call)
            return as_flattened(*arguments)

        monkeypatch.setattr(training_step, "as_flattened", noting)
        torch.manual_seed(0)
        for call in range(1, calls + 1):
            before(call)
            step(batch)
        return checked, as_bytes([*work.model.buffers(), *(param.grad for param in work.model.parameters())])

    return checks


def test_which_calls_are_checked(checks):
    _, unchecked = checks(17, check=False)
    assert checks(17) == ([1, 2, 4, 8, 16], unchecked)
    assert checks(17, check_every=5) == ([1, 2, 4, 5, 8, 10, 15, 16], unchecked)
    assert checks(3, check=False)[0] == []
    with pytest.raises(FlatstepError, match="check_every takes a whole number above 0"):
        checks(1, check_every=0)


def test_other_threads_are_checked_at_once(checks):
    threads = torch.get_num_threads()
    try:
        assert checks(6, before=lambda call: torch.set_num_threads(threads + (call >= 5)))[0] == [1, 2, 4, 5]
    finally:
        torch.set_num_threads(threads)


def test_a_check_that_does_not_fit_is_skipped(checks):
    with pytest.warns(UserWarning, match="does not fit in memory") as caught:
        _, found = checks(5, in_eager=lambda call: torch.empty(2**60 * (call > 1), dtype=torch.uint8))
    assert found == checks(5, check=False)[1] and len(caught) == 1


@pytest.fixture
def copied(root, tmp_path):
    """The stored files of one workload, to be damaged."""
    shutil.copytree(root / "targets", tmp_path / "targets")
    return tmp_path / "targets/cpu/optimized_models"


def test_a_file_that_goes_wrong_later_is_caught_and_eagers_gradients_stay(copied, tmp_path):
    with (copied / "steady_branch_rank0.py").open("a") as file:
        file.write(LATE_FAULT)
    work = load_workload("cpu", root=tmp_path, name="steady_branch")
    step = load_step("cpu", work.model, root=tmp_path, name="steady_branch")
    batch, twin = work.batch(torch.default_generator), copy.deepcopy(work.model)
    for _ in range(3):
        step(batch)
    with pytest.raises(FlatstepError, match=r"differs from eager in gradient of .* are eager's"):
        step(batch)
    for _ in range(4):
        work.loss(twin, batch).backward()
    assert as_bytes(x.grad for x in work.model.parameters()) == as_bytes(x.grad for x in twin.parameters())


LATE_FAULT = """
right_step, calls = step, iter(range(100))

def step(*arguments):
    loss, grads = right_step(*arguments)
    factor = 1 if next(calls) < 3 else 2
    return loss, {name: grad * factor for name, grad in grads.items()}
"""
CONFLICT = "<<<<<<< HEAD\n{0}=======\n{0}>>>>>>> other\n".format


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("stateful_rank0.py", lambda text: text[: text.index("def step")], "is cut short"),
        ("stateful_rank0.py", lambda text: text[: text.rindex("(") + 1], "is cut short"),
        ("stateful_rank0.py", lambda text: "", "is cut short"),
        ("stateful_rank0.py", CONFLICT, "line 1, has a conflict marker"),
        ("stateful_rank0.py", lambda text: text.replace("FORMAT = 2", "FORMAT = 3"), "has format 3"),
        ("stateful_manifest.json", lambda text: text[:-50], "is cut short"),
        ("stateful_manifest.json", CONFLICT, "line 1, has a conflict marker"),
        ("stateful_manifest.json", lambda text: text.replace('"frozen"', '"ice"'), "lacks the key frozen"),
        ("stateful_manifest.json", lambda text: text.replace('"format"', '"form"'), "does not state its format"),
        ("../stateful.toml", CONFLICT, "line 1, has a conflict marker"),
    ],
)
def test_a_damaged_file_is_named(copied, tmp_path, loaded, file, damage, message):
    (copied / file).write_text(damage((copied / file).read_text()))
    with pytest.raises(FlatstepError, match=f"{(copied / file).name}.*{message}"):
        load_step("cpu", loaded()[0].model, root=tmp_path, name="stateful")


def test_a_manifest_that_records_no_assumptions_is_guarded_from_the_first_call(copied, tmp_path, loaded):
    manifest = json.loads((copied / "stateful_manifest.json").read_text())
    del manifest["assumed"], manifest["written"]
    (copied / "stateful_manifest.json").write_text(json.dumps(manifest))
    work, _, batch = loaded()
    step = load_step("cpu", work.model, root=tmp_path, name="stateful")
    for _ in range(2):
        step(batch)
    work.model[1].eps = 0.5
    with pytest.warns(UserWarning, match="model.1.eps is 0.5"):
        step(batch)
