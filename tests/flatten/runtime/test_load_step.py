import copy
import pickle
import shutil

import pytest
import torch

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
    with pytest.raises(FlatstepError, match="no longer tied"):
        step(batch)


def test_changes_to_the_modules_after_the_first_call_are_refused(loaded):
    work, step, batch = loaded()
    step(batch)
    with pytest.raises(FlatstepError, match="requires grad"):
        step(batch | {"x": batch["x"].clone().requires_grad_()})
    work.model[1].eval()
    with pytest.raises(FlatstepError, match=r"model\.1 in train mode"):
        step(batch)
    work.model.train()[3].head = torch.nn.Linear(12, 2)
    with pytest.raises(FlatstepError, match="submodule of 3 has been replaced"):
        step(batch)


def test_the_model_can_still_be_pickled(loaded):
    assert pickle.loads(pickle.dumps(loaded()[0].model))[1].num_features == 8


def test_loading_leaves_the_random_state_alone(loaded):
    before = torch.manual_seed(7).get_state()
    loaded()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_changed_model_fails_the_first_call_and_is_left_as_it_was(loaded):
    work, step, batch = loaded()
    work.model[1].eps = 0.5
    before = as_bytes(work.model.buffers())
    with pytest.raises(FlatstepError, match="differs from eager in loss"):
        step(batch)
    assert as_bytes(work.model.buffers()) == before
    assert all(param.grad is None for param in work.model.parameters())


def test_the_check_can_be_turned_off(loaded):
    work, step, batch = loaded(check=False)
    work.model.forward = None
    assert step(batch).isfinite()


def test_the_other_side_of_a_traced_branch_fails_loudly(loaded):
    _, step, batch = loaded("steady_branch")
    with pytest.raises(RuntimeError, match=r"workloads.py, line \d+ reads a value that was True"):
        step(batch | {"x": batch["x"] + 1000})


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


def test_other_threads_are_checked_again_and_named(loaded):
    work, step, batch = loaded()
    threads = torch.get_num_threads()
    step(batch)
    work.model[1].eps = 0.5
    try:
        torch.set_num_threads(threads + 1)
        with pytest.raises(FlatstepError, match=f"threads is {threads + 1}, was 1"):
            step(batch)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("version", ["2.0.0", str(torch.__version__)], ids=["another torch", "the same torch"])
def test_only_under_another_torch_are_later_calls_checked(root, tmp_path, version):
    shutil.copytree(root / "targets", tmp_path / "targets")
    manifest = tmp_path / "targets/cpu/optimized_models/stateful_manifest.json"
    manifest.write_text(manifest.read_text().replace(torch.__version__, version))
    work, checked = load_workload("cpu", root=tmp_path, name="stateful"), []
    step = load_step("cpu", work.model, root=tmp_path, name="stateful")
    with work.model.register_forward_hook(lambda *_: checked.append(call)):
        for call in range(1, 10):  # noqa: B007
            step(work.batch(torch.default_generator))
    assert checked == ([1, 2, 4, 8] if version == "2.0.0" else [1])
