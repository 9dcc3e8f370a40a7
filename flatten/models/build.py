"""Build the workload that the settings describe, with the same weights in every process."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch

from flatten.config.model_names import HF, RECORDED
from flatten.config.presets import LAYERS, PRESETS
from flatten.config.settings import Settings
from flatten.config.target import Target
from flatten.eager import batches
from flatten.eager.workload import Workload, under_autocast
from flatten.models.layers import layer_workload
from flatten.models.llama import llama_workload
from flatten.models.own_imports import own_imports
from flatten.models.recorded import recorded_workload
from flatten.models.user_file import file_workload


def build_workload(located_model: str, settings: Settings, target: Target) -> Workload:
    """`located_model` comes from `locate_model`. This seeds the global random generators."""
    workload = _build(located_model, settings, target)
    return replace(workload, loss=under_autocast(workload.loss)) if settings.autocast else workload


def _build(located_model: str, settings: Settings, target: Target) -> Workload:
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    sizes = settings.model_dump(include={"seq_len", "batch_size"}, exclude_none=True)
    dtype: Any = getattr(torch, settings.dtype) if settings.dtype else None
    if located_model.startswith(HF):
        from flatten.models.hf import hf_workload

        # transformers casts the weights itself, and keeps in float32 the tables that need it.
        stored_dtype = torch.float32 if settings.mixed_precision else dtype
        return hf_workload(Path(located_model.removeprefix(HF)), dtype=stored_dtype, target=target, **sizes)
    if located_model.startswith(RECORDED):
        return recorded_workload(Path(located_model.removeprefix(RECORDED)))
    if located_model in PRESETS:
        workload = llama_workload(PRESETS[located_model].config, **sizes)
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

    def batch(generator: torch.Generator) -> Any:
        return batches.map_tensors(cast, workload.batch(generator))

    # Not `model.to(dtype)`, which would drop the imaginary part of a complex buffer.
    for tensor in [*workload.model.buffers(), *([] if keep_parameters else workload.model.parameters())]:
        tensor.data = cast(tensor.data)
    return replace(workload, batch=batch)
