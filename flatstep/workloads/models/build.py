"""Build the workload that the settings describe, with the same weights in every process."""

import functools
import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch

from flatstep.errors import FlatstepError
from flatstep.files.model_names import HF, RECORDED
from flatstep.files.presets import LAYERS, PRESETS
from flatstep.files.ranges import Range, parse_ranges
from flatstep.files.settings import Settings
from flatstep.files.target import Target
from flatstep.workloads import batches
from flatstep.workloads.models.layers import layer_workload
from flatstep.workloads.models.llama import llama_workload
from flatstep.workloads.models.own_imports import own_imports
from flatstep.workloads.models.recorded import recorded_workload, with_recorded_sizes
from flatstep.workloads.models.user_file import file_workload
from flatstep.workloads.recorded import Recorded
from flatstep.workloads.resizing import with_sizes
from flatstep.workloads.workload import Workload, under_autocast


def build_workload(located_model: str, settings: Settings, target: Target, groups: Mapping[str, Any]) -> Workload:
    """`located_model` comes from `locate_model`, and a recording needs `groups`. This seeds the global generators."""
    workload = _with_sizes(_build(located_model, settings, target, groups), settings)
    return replace(workload, loss=under_autocast(workload.loss)) if settings.autocast else workload


def _with_sizes(workload: Workload, settings: Settings) -> Workload:
    try:
        ranges = parse_ranges(settings.sizes or workload.sizes or None)
    except ValueError as problem:
        raise FlatstepError(f"The Workload's sizes are {workload.sizes!r}: {problem}.") from None
    if isinstance(workload, Recorded):
        return with_recorded_sizes(workload, ranges)
    if not ranges:
        return workload
    batch, is_own_size = with_sizes(workload.batch, ranges)
    return replace(workload, batch=batch, flops=workload.flops if is_own_size else None)


def _build(located_model: str, settings: Settings, target: Target, groups: Mapping[str, Any]) -> Workload:
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    sizes = settings.model_dump(include={"seq_len", "batch_size"}, exclude_none=True)
    dtype: Any = getattr(torch, settings.dtype) if settings.dtype else None
    if located_model.startswith(HF):
        from flatstep.workloads.models.hf import hf_workload

        # transformers casts the weights itself, and keeps in float32 the tables that need it.
        stored_dtype = torch.float32 if settings.mixed_precision else dtype
        return hf_workload(Path(located_model.removeprefix(HF)), dtype=stored_dtype, target=target, **sizes)
    if located_model.startswith(RECORDED):
        return recorded_workload(Path(located_model.removeprefix(RECORDED)), groups)
    if located_model in PRESETS:
        longest = parse_ranges(settings.sizes).get("T", Range(0, 0)).highest
        workload = llama_workload(PRESETS[located_model].config, **sizes, longest=longest)
    elif located_model in LAYERS:
        assert settings.shape and settings.recipe
        workload = layer_workload(located_model, settings.shape, settings.recipe)
    else:
        file, _, function = located_model.rpartition(":")
        with own_imports(Path(file).parent):
            workload = file_workload(Path(file), function, sizes)
    return _cast(workload, dtype, keep_parameters=settings.mixed_precision) if dtype else workload


def _cast(workload: Workload, dtype: torch.dtype, keep_parameters: bool) -> Workload:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    @functools.wraps(workload.batch)
    def batch(generator: torch.Generator, **sizes: int) -> Any:
        return batches.map_tensors(cast, workload.batch(generator, **sizes))

    # Not `model.to(dtype)`, which would drop the imaginary part of a complex buffer.
    for tensor in [*workload.model.buffers(), *([] if keep_parameters else workload.model.parameters())]:
        tensor.data = cast(tensor.data)
    return replace(workload, batch=batch)
