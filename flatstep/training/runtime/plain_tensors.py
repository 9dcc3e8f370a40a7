"""The tensors that a step uses, and that are no parameters or buffers: in an attribute, a list or a global.

They may hold the user's data, so a rank file gets them among its weights, and never has a copy.
"""

from collections.abc import Callable, Collection
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from flatstep.training.runtime.assumptions import EVERY_NAME, Reading

Place = tuple[Any, Any]
"""A dict or a list, and a key of it."""


def places_in(model: nn.Module, loss: object, is_inside: bool) -> dict[str, Place]:
    """Where each such tensor or array is, by its name among the weights. The arguments are those of `Reading`."""
    places = Reading(model, loss, EVERY_NAME, is_inside=is_inside).places.items()
    own = {id(x) for x in (*model.parameters(), *model.buffers())}
    found = ((path, place, place[0][place[1]]) for path, place in places)
    return {
        path.removeprefix("model."): place
        for path, place, value in found
        if isinstance(value, Tensor | numpy.ndarray) and id(value) not in own
    }


def name_of(constant: Tensor, places: dict[str, Place]) -> str | None:
    """For a constant of a trace. torch makes a new tensor of an array, so an array is known by its contents."""
    for name, (table, key) in places.items():
        value = table[key]
        if isinstance(value, numpy.ndarray) and value.flags.c_contiguous and constant.is_cpu:
            is_alike = (f"torch.{value.dtype}", value.shape) == (str(constant.dtype), constant.shape)
            if is_alike and constant.is_contiguous() and value.tobytes() == constant.numpy().tobytes():
                return name
        elif value is constant:
            return name
    return None


class PlainTensors:
    """Reads them from the live model. The guards or the tape hold each to what it was."""

    def __init__(self, names: Collection[str], find: Callable[[], dict[str, Place]]) -> None:
        self._names, self._find, self._places = names, find, dict[str, Place]()

    def read(self) -> dict[str, Tensor]:
        """One that the model has yet to make, such as a cache, is left out."""
        if len(found := self._read()) < len(self._names):
            self._places = {name: place for name, place in self._find().items() if name in self._names}
            found = self._read()
        return found

    def _read(self) -> dict[str, Tensor]:
        try:
            return {name: torch.as_tensor(table[key]) for name, (table, key) in self._places.items()}
        except (LookupError, AttributeError, TypeError, RuntimeError):  # it is gone, or is something else by now
            return {}
