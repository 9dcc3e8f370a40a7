"""The conditions that matter most on a GPU. Recording and adopting them needs none."""

import os

import pytest
import torch
from torch.nn import attention

import flatstep
from flatstep.errors import FlatstepError
from flatstep.files.manifest import Assumed, Surroundings, changed_conditions
from flatstep.files.room import NoRoom, require_room
from flatstep.files.target import Target
from flatstep.files.variables import for_start_up
from flatstep.training.runtime.assumptions import Reading
from flatstep.training.runtime.guards import Guards
from flatstep.workloads.conditions import adopt_conditions, current_conditions, without_filling
from flatten.control.baseline import flatten

CPU = torch.device("cpu")
OWN_ATTENTION = """
import torch


class Handle:
    def remove(self):
        pass


class Net(torch.nn.Linear):
    pass


torch.nn.attention.register_flash_attention_impl("own", register_fn=Handle)
"""


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


def test_the_workers_prove_a_recording_under_the_flash_attention_that_its_script_chose(
    open_session, tmp_path, monkeypatch
):
    (tmp_path / "own_attention.py").write_text(OWN_ATTENTION)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("FLATSTEP", raising=False)
    before, threads = current_conditions(CPU), torch.get_num_threads()
    model = flatstep.attach(__import__("own_attention").Net(4, 4), root=tmp_path)
    attention.activate_flash_attention_impl("own")
    torch.set_num_threads(1)
    try:
        for _ in range(8):
            model(torch.randn(6, 4)).square().mean().backward()
    finally:
        attention.restore_flash_attention_impl()
        torch.set_num_threads(threads)
    with open_session("cpu", tmp_path) as session:
        flatten(session)
        assert session.manifest(session.stored.flattened).conditions["flash_attention"] == "own"
    assert "flash_attention" not in before, "stored conditions that lack it would count as changed"


def test_a_flash_attention_that_the_workers_lack_is_named():
    with pytest.raises(FlatstepError, match="activated the flash attention missing, and the workers cannot"):
        adopt_conditions(current_conditions(CPU) | {"flash_attention": "missing"})


def test_warn_only_is_a_changed_condition(deterministic):
    deterministic(True)
    proven = current_conditions(CPU)
    deterministic(True, warn_only=True)
    assert changed_conditions(proven, current_conditions(CPU)) == ["deterministic_warn_only is True, was None"]


def test_filling_is_off_within_a_flat_call_and_on_again_after_it_even_if_it_fails(deterministic, monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    deterministic(True)
    assert without_filling(lambda: torch.utils.deterministic.fill_uninitialized_memory) is False
    with pytest.raises(ZeroDivisionError):
        without_filling(divmod, 1, 0)
    assert torch.empty(3).isnan().all()


@pytest.mark.parametrize("name", [*for_start_up(threads=1), "A_SETTING_OF_THE_MODEL"])
def test_a_script_need_not_have_the_variables_that_start_a_worker(monkeypatch, name):
    model, read = torch.nn.Identity(), Surroundings(variables=[name])
    monkeypatch.setenv(name, "1")
    texts = Reading(model, None, [], surroundings=read).texts
    guards = Guards(model, Assumed(reads=[], changing=[], values=texts, hooks={}, surroundings=read), lambda: None)
    del os.environ[name]
    assert bool(guards.change()) == (name == "A_SETTING_OF_THE_MODEL")
    guards.accept()
    os.environ[name] = "2"
    assert name in guards.change().text


def test_ranks_on_one_card_share_its_memory():
    require_room(Target.parse("h100-sm90_fsdp2"), 50 << 30, 80 << 30)
    with pytest.raises(NoRoom, match=r"need about 100.0 GiB, and 80.0 GiB is free. Choose a smaller --model"):
        require_room(Target.parse("h100-sm90_fsdp2_onecard"), 50 << 30, 80 << 30)


def test_the_older_getter_works_under_a_scripts_precision():
    try:
        adopt_conditions(current_conditions(CPU) | {"matmul_precision": "tf32"})
        assert torch.get_float32_matmul_precision() == "high"
        assert current_conditions(CPU)["matmul_precision"] == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.mkldnn.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"
