"""Use a target's result from your own program."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy
import torch
import torch.distributed as dist
from torch import nn

from flatstep.errors import FlatstepError
from flatstep.files.damage import require_whole_rank_file
from flatstep.files.manifest import Manifest
from flatstep.files.model_names import HF, RECORDED, locate_model
from flatstep.files.rank_files import manifest_name, rank_file_name
from flatstep.files.stored import StoredWorkload
from flatstep.files.uses import ARGUMENT
from flatstep.training.runtime.flat_step import import_rank_file
from flatstep.training.runtime.ledger import Ledger
from flatstep.training.runtime.own_loss import loss_for
from flatstep.training.runtime.training_step import TrainingStep
from flatstep.workloads.materialize import materialize
from flatstep.workloads.source_lines import line_of
from flatstep.workloads.step import Loss
from flatstep.workloads.workload import Workload, hf_loss, under_autocast


def load_step(
    target: str,
    model: nn.Module,
    *,
    root: str | Path = ".",
    name: str | None = None,
    check: bool = True,
    check_every: int | None = None,
    loss: Loss | None = None,
) -> TrainingStep:
    """The target's optimized step, bound to `model`.

    >>> step = load_step("cpu", model)
    >>> loss = step(batch)  # loss = loss_fn(model, batch); loss.backward()

    A call that the step was not traced for runs eagerly, with one warning. With `check`, calls 1, 2, 4, 8 and so on
    are repeated eagerly, as is every `check_every`th, and raise if a bit differs. Eager takes `loss(model, batch)`.
    By default that is the workload's, for which a workload of your own is built once more.
    On a target of several ranks, each calls this, with the model sharded as the target has it.
    """
    if not (isinstance(target, str) and isinstance(model, nn.Module)):
        raise TypeError("load_step takes a target, such as 'cpu', and then an nn.Module")
    if check_every is not None and not (check and type(check_every) is int and check_every > 0):
        raise FlatstepError(f"check_every takes a whole number above 0, and needs check=True. It is {check_every!r}.")
    stored = _select(target, root, name)
    ranks, found = stored.target.world_size, dist.get_world_size() if dist.is_initialized() else 1
    if ranks not in (1, found):
        raise FlatstepError(
            f"Target {stored.target} has {ranks} ranks, and this program has {found}. Start it under torchrun, "
            "and call init_process_group and shard the model before load_step."
        )
    file = stored.optimized / rank_file_name(stored.name, dist.get_rank() if ranks > 1 else 0)
    if not file.exists():
        raise FlatstepError(f"There is no {file}. Make it with: {stored.flatten_command()}")
    manifest = Manifest.read(stored.optimized / manifest_name(stored.name))
    if manifest.halves and (
        list(manifest.halves.grad_outputs.values()) != [(manifest.loss_dtype, (), ())]
        or any(key.startswith(ARGUMENT) for key in manifest.halves.uses)
    ):
        raise FlatstepError(f"The model of {stored} does not make a whole step by itself, so use flatstep.attach.")
    if manifest.halves and not manifest.assumed:
        raise FlatstepError(f"The Python of the model of {stored} must run in each call, so use flatstep.attach.")
    module = load_rank_file(file)
    make_loss = partial(_loss, replace(stored, settings=manifest.settings), model, loss)
    return TrainingStep(module, manifest, model, make_loss, Ledger(line_of(sys._getframe(1))), check, check_every)


def load_rank_file(file: Path) -> ModuleType:
    require_whole_rank_file(file)
    try:
        return import_rank_file(file, file.read_bytes())
    except FileNotFoundError as error:
        raise FlatstepError(f"{file} needs {error.filename}, which is missing. Restore it from git.") from None


def load_workload(target: str, *, root: str | Path = ".", name: str | None = None) -> Workload:
    """The target's workload on the CPU, whole and unwrapped: its model, `batch` and `loss`."""
    stored = _select(target, root, name)
    workload = _build(stored)
    with _keeping_random_state():
        materialize(workload, torch.device("cpu"))
    return workload


def _select(target: str, root: str | Path, name: str | None) -> StoredWorkload:
    stored = StoredWorkload.select(target, root=root, name=name)
    if stored.settings.model.startswith(RECORDED) and stored.target.world_size > 1:
        raise FlatstepError(f"{stored} is a part of a parallel script's model, so use flatstep.attach.")
    return stored


def _loss(stored: StoredWorkload, model: nn.Module, given: Loss | None) -> Loss:
    if given or stored.settings.model.startswith(HF):  # known without building the model
        return under_autocast(given or hf_loss) if stored.settings.autocast else given or hf_loss
    return loss_for(model, _build(stored))


def _build(stored: StoredWorkload) -> Workload:
    from flatstep.workloads.models.build import build_workload

    with _keeping_random_state():
        model = locate_model(stored.settings.model, stored.root, stored.target)
        return build_workload(model, stored.settings, stored.target, {})


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_available() else []):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
