"""Walk a batch: tensors in any nesting of tuples, lists and dicts."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from flatstep.files.concealing import concealed


def leaves(batch: Any, path: str = "") -> dict[str, Any]:
    """Each leaf under its dotted path, such as `input_ids` or `0`. A lone tensor is `input`."""
    if type(batch) is torch.Tensor or not isinstance(batch, (dict, tuple, list, Mapping)):  # Mapping is slow to ask
        return {path[:-1] or "input": batch}
    found: dict[str, Any] = {}
    for key, item in enumerate(batch) if isinstance(batch, (tuple, list)) else batch.items():
        found |= leaves(item, f"{path}{key}.")
    return found


def tensors(batch: Any) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves(batch).items() if isinstance(leaf, torch.Tensor)}


def constants(batch: Any) -> dict[str, str]:
    return {path: concealed(repr(x)) for path, x in leaves(batch).items() if not isinstance(x, torch.Tensor)}


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], batch: Any) -> Any:
    """The same containers with `function` applied to each tensor, in the order of `tensors`."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        mapped: Any = copy.copy(batch)
        mapped.update({key: map_tensors(function, item) for key, item in batch.items()})
        return mapped
    if isinstance(batch, tuple | list):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch
