"""A workload from a recording, with new batches that are made of the recorded ones."""

import pickle
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flatten.eager.parts import laid_out
from flatten.eager.recorded import Recorded, RecordedCall
from flatten.errors import FlatstepError
from flatten.ir.layout import Layout
from flatten.models.own_imports import own_imports
from flatten.store.recording import CALLS_FILE, MODEL_FILE, RECORD_AGAIN, Recording

_NOISE = 0.05  # of each value

Batch = dict[str, Tensor]


def recorded_workload(folder: Path) -> Recorded:
    recording = Recording.read(folder)
    folders = recording.import_folders(folder)
    sys.path[:0] = [each for each in folders if each not in sys.path]
    try:
        with own_imports(Path(folders[0]) if folders else folder):
            model, (call, batches) = (_load(folder / name) for name in (MODEL_FILE, CALLS_FILE))
    except (OSError, ImportError, AttributeError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise FlatstepError(f"The recording in {folder} does not load: {error}. {RECORD_AGAIN}") from None
    _register_outputs(model)
    return Recorded(model, partial(_draw, call, batches), call, conditions=recording.conditions)


def uniform_integers(batch: Batch) -> list[str]:
    """Those with one value throughout, as a mask without padding has. Libraries take other paths for these."""
    integers = {name: x for name, x in batch.items() if not (x.is_floating_point() or x.is_complex()) and x.numel()}
    return [name for name, tensor in integers.items() if tensor.min() == tensor.max()]


def _register_outputs(model: torch.nn.Module) -> None:
    """transformers notes in `__init__`, which unpickling skips, where a model's hidden states come from."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", {})
    for module in (module for module in model.modules() if hasattr(module, "_can_record_outputs")):
        registry[str(type(module)) if type(registry) is dict else module] = module._can_record_outputs


def _load(file: Path) -> Any:
    def place(storage: Any, saved_on: str) -> Any:
        return storage if saved_on == "cpu" else storage.cuda()  # this rank's card, whichever the script had

    return torch.load(file, map_location=place, weights_only=False)


def _draw(call: RecordedCall, recorded: Sequence[Batch], generator: torch.Generator) -> Batch:
    """Rows from any of the recorded batches, where all tensors have the same rows, and noise on the floats."""
    batch = recorded[int(torch.randint(len(recorded), (), generator=generator))]
    lengths = {len(tensor) for tensor in batch.values() if tensor.dim()}
    if len(lengths) == 1:
        rows = torch.randperm(len(recorded) * (length := lengths.pop()), generator=generator)[:length]
        mixed = {name: torch.cat([each[name] for each in recorded])[rows] for name, x in batch.items() if x.dim()}
        batch = batch | mixed if uniform_integers(batch | mixed) == uniform_integers(batch) else batch
    devices = {name: "cpu" if " on cpu" in call.texts.get(name, "") else call.device_type for name in batch}
    return {
        name: laid_out(Layout.of(recorded[0][name]), _shaken(x, generator).to(devices[name]))
        for name, x in batch.items()
    }


def _shaken(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Whole numbers stay, since they may be a mask, labels or positions."""
    if not tensor.is_floating_point():
        return tensor
    factors = 1 - _NOISE * torch.rand(tensor.shape, generator=generator)  # so probabilities stay such
    return tensor.where(tensor == tensor.round(), (tensor * factors).to(tensor.dtype))
