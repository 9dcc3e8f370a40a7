"""A workload from a recording, with new batches that are made of the recorded ones."""

import pickle
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Generator, Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatstep.files.ranges import Range
from flatstep.files.recording import RECORD_AGAIN, Recording, calls_file, model_file
from flatstep.files.sizes import Form
from flatstep.files.uses import SEED
from flatstep.workloads.ambience import put_in_place
from flatstep.workloads.models import first_recordings
from flatstep.workloads.models.own_imports import own_imports
from flatstep.workloads.parts import laid_out
from flatstep.workloads.recorded import Recorded, RecordedCall
from flatstep.workloads.resizing import SizedBatches, like_in_variety, stretched, uniform_integers
from flatstep.workloads.saved_meshes import on_axes

_NOISE = 0.05  # of each value

Batch = dict[str, Tensor]


def load_recording(folder: Path, groups: Mapping[str, Any]) -> tuple[nn.Module, RecordedCall, list[Batch]]:
    """This rank's part of it. `groups` are the target's process groups by axis."""
    recording, rank = Recording.read(folder), dist.get_rank() if groups else 0
    if recording.python not in (None, sysconfig.get_python_version()):
        raise FlatstepError(
            f"The recording in {folder} was made with Python {recording.python}, and holds bytecode that Python "
            f"{sysconfig.get_python_version()} cannot run. Use that version here too. Or else: {RECORD_AGAIN}"
        )
    folders = recording.import_folders(folder)
    sys.path[:0] = [each for each in folders if each not in sys.path]
    try:
        with own_imports(Path(folders[0]) if folders else folder), on_axes(groups):
            model, calls = _load(folder / model_file(rank)), _load_calls(folder / calls_file(rank), recording.format)
        return model, RecordedCall.from_data(calls), calls["batches"]
    except (OSError, ImportError, AttributeError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise FlatstepError(f"The recording in {folder} does not load: {error}. {RECORD_AGAIN}") from None


def recorded_workload(folder: Path, groups: Mapping[str, Any]) -> Recorded:
    recording, (model, call, batches) = Recording.read(folder), load_recording(folder, groups)
    _register_outputs(model)
    put_in_place(call.ambience)
    for name, dtype in call.grad_dtypes.items():
        model.get_parameter(name).grad_dtype = dtype
    batch: Any = partial(_draw, call, batches, None)
    if (form := recording.form) and (typical := form.sizes_in(batches[0])):
        layouts_at = cache(partial(_layouts_at, model, call, batches[0], form))
        batch = SizedBatches({}, typical, partial(_draw, call, batches, layouts_at), recording.seen)
    return Recorded(model, batch, call, conditions=recording.conditions, update=recording.update)


def with_recorded_sizes(workload: Recorded, ranges: dict[str, Range]) -> Recorded:
    """A size that is given no range takes in all that were seen."""
    batch: Any = workload.batch
    varied = batch.typical if isinstance(batch, SizedBatches) else {}
    if unknown := [name for name in ranges if name not in varied]:
        found = f"only {' and '.join(varied)}" if varied else "no size"
        raise FlatstepError(f"{unknown[0]} is not a size of this recording, in which {found} changed. {RECORD_AGAIN}")
    for name, value in varied.items() if ranges else ():
        seen = [point[name] for point, _ in batch.seen]
        batch.ranges[name] = ranges.get(name, Range(min(seen), max(seen)))
        if value not in batch.ranges[name].values:
            raise FlatstepError(f"{name}={batch.ranges[name]} leaves out {value}, the recording's typical size.")
    return workload


def _register_outputs(model: nn.Module) -> None:
    """transformers notes in `__init__`, which unpickling skips, where a model's hidden states come from."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", {})
    for module in (module for module in model.modules() if hasattr(module, "_can_record_outputs")):
        registry[str(type(module)) if type(registry) is dict else module] = module._can_record_outputs


def _load_calls(file: Path, version: int) -> Any:
    return first_recordings.as_data(*_load(file, first_recordings.PICKLE_MODULE)) if version == 1 else _load(file)


def _load(file: Path, pickle_module: Any = pickle) -> Any:
    def place(storage: Any, saved_on: str) -> Any:
        return storage if saved_on == "cpu" else storage.cuda()  # this rank's card, whichever the script had

    return torch.load(file, map_location=place, pickle_module=pickle_module, weights_only=False)


def _draw(
    call: RecordedCall,
    recorded: Sequence[Batch],
    layouts_at: Callable[..., dict[str, Layout]] | None,
    generator: Generator,
    **sizes: int,
) -> Batch:
    """Rows from any of the recorded batches, where all tensors have the same rows, and noise on the floats.

    Without `sizes`, only the batches of the first one's size serve, so that none has to be stretched.
    """
    layouts = layouts_at(**sizes) if layouts_at and sizes else {name: Layout.of(x) for name, x in recorded[0].items()}
    if not sizes:
        recorded = [each for each in recorded if all(x.shape == layouts[name].shape for name, x in each.items())]
    source = recorded[int(torch.randint(len(recorded), (), generator=generator))]
    batch = {name: like_in_variety(stretched(x, layouts[name].shape), x) for name, x in source.items()}
    if len({len(tensor) for tensor in batch.values() if tensor.dim()}) == 1:
        pools = {
            name: torch.cat([stretched(each[name], (len(each[name]), *x.shape[1:])) for each in recorded])
            for name, x in batch.items()
            if x.dim()
        }
        pool, wanted = next((len(pools[name]), len(batch[name])) for name in pools)
        rows = torch.randperm(max(pool, wanted), generator=generator)[:wanted] % pool
        mixed = {name: each[rows] for name, each in pools.items()}
        batch = batch | mixed if uniform_integers(batch | mixed) == uniform_integers(batch) else batch
    return {name: _placed(call, name, layouts[name], _shaken(x, generator)) for name, x in batch.items()}


def _placed(call: RecordedCall, name: str, layout: Layout, tensor: Tensor) -> Tensor:
    return laid_out(layout, tensor.to("cpu" if name in call.arguments_on_host else call.device_type))


def _layouts_at(model: nn.Module, call: RecordedCall, typical: Batch, form: Form, **sizes: int) -> dict[str, Layout]:
    """Where the recording could not tell how an output's shape follows from the sizes, the model is asked."""
    layouts = form.at(sizes)
    if not (unknown := [name for name in typical if name not in layouts]):
        return layouts
    arguments = {name: _placed(call, name, x, stretched(typical[name], x.shape)) for name, x in layouts.items()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    cards = [torch.cuda.current_device()] if call.device_type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(cards), call.casting(), _reparametrize_module(model, buffers):
        outputs = call.outputs(model, arguments)
    for name in unknown:
        order = sorted(range(typical[name].dim()), key=lambda dim: -typical[name].stride()[dim])
        shape = outputs[name.removeprefix(SEED)].shape
        repeated = [size if stride else 1 for size, stride in zip(shape, typical[name].stride(), strict=True)]
        layouts[name] = Layout.of(
            torch.empty_permuted(repeated, order, dtype=typical[name].dtype, device="meta").expand(shape)
        )
    return layouts


def _shaken(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Whole numbers stay, since they may be a mask, labels or positions."""
    if not tensor.is_floating_point():
        return tensor
    factors = 1 - _NOISE * torch.rand(tensor.shape, generator=generator)  # so probabilities stay such
    return tensor.where(tensor == tensor.round(), (tensor * factors).to(tensor.dtype))
