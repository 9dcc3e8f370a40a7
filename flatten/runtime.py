"""Use a target's result from your own program."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from flatten.errors import FlatstepError
from flatten.first_use import CheckedStep
from flatten.flat_step import FlatStep, import_rank_file
from flatten.manifest import Manifest
from flatten.materialize import materialize
from flatten.models.spec import HF, locate_model
from flatten.rank_files import manifest_name, rank_file_name
from flatten.settings import Settings
from flatten.stored import StoredWorkload
from flatten.target import Target
from flatten.workload import Workload, hf_loss, under_autocast


def load_step(
    target: str, model: nn.Module, *, root: str | Path = ".", name: str | None = None, check: bool = True
) -> FlatStep:
    """The target's optimized step, bound to `model`.

    >>> step = load_step("cpu", model)
    >>> loss = step(batch)  # loss = loss_fn(model, batch); loss.backward()

    With `check`, the first call also runs eagerly, and raises if a bit differs. That takes the
    workload's loss function, so a workload of your own is built once more here.
    """
    if not (isinstance(target, str) and isinstance(model, nn.Module)):
        raise TypeError("load_step takes a target, such as 'cpu', and then an nn.Module")
    stored = StoredWorkload.select(target, root=root, name=name)
    if stored.target.world_size > 1:
        raise FlatstepError(f"load_step runs targets of one rank; {target} has {stored.target.world_size}.")
    file = stored.optimized / rank_file_name(stored.name, 0)
    if not file.exists():
        raise FlatstepError(f"There is no {file}. Make it with: {stored.flatten_command()}")
    manifest = Manifest.read(stored.optimized / manifest_name(stored.name))
    function = import_rank_file(file, file.read_bytes()).step
    if check:
        step: FlatStep = CheckedStep(function, manifest, model, {}, loss=_loss(manifest.settings, stored.root))
    else:
        step = FlatStep(function, manifest, model, {})
    step.require_traced_model()
    return step


def load_workload(target: str, *, root: str | Path = ".", name: str | None = None) -> Workload:
    """The target's workload on the CPU, whole and unwrapped: its model, `batch` and `loss`."""
    stored = StoredWorkload.select(target, root=root, name=name)
    workload = _build(stored.settings.model_copy(update={"mixed_precision": False}), stored.root)
    with _keeping_random_state():
        materialize(workload, torch.device("cpu"))
    return workload


def _loss(settings: Settings, root: Path) -> Callable[[Any, Any], torch.Tensor]:
    if settings.model.startswith(HF):  # known without building the model
        return under_autocast(hf_loss) if settings.autocast else hf_loss
    return _build(settings, root).loss


def _build(settings: Settings, root: Path) -> Workload:
    from flatten.models.build import build_workload

    with _keeping_random_state():
        return build_workload(locate_model(settings.model, root, Target("cpu")), settings, Target("cpu"))


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_available() else []):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
