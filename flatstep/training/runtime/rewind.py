"""Try a flat step, and put back what it has changed, so that the same step can be made again eagerly."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.files.results import input_of
from flatstep.training.runtime.ledger import Eager
from flatstep.training.runtime.peers import Peers
from flatstep.workloads import batches, results, sharding
from flatstep.workloads.digest import rng_states, set_rng_states
from flatstep.workloads.step import Results

Names = list[str] | None
"""Of parameters, buffers and batch entries, as `flatstep.workloads.results` has them. None stands for all."""


class Snapshot:
    """Some of a step's inputs, and the random state."""

    def __init__(self, model: nn.Module, batch: Any, names: Names, device: torch.device) -> None:
        self._model, self._batch, self._names, self._device = model, batch, names, device
        self.saved = {name: tensor.clone() for name, tensor in self.current().items()}
        self._random_states = rng_states(device)

    def current(self) -> dict[str, Tensor]:
        """Looked up anew each time, since eager may assign a new tensor to a name."""
        if self._names is None:
            return results.inputs(dict(self._model.named_parameters()), self._model, self._batch)
        return {name: self._find(*input_of(name)) for name in self._names}

    def rewind(self) -> None:
        for name, tensor in self.current().items():
            if 0 not in tensor.stride():  # nothing can write to an expanded tensor
                tensor.data.copy_(self.saved[name])
        set_rng_states(self._random_states, self._device)

    def _find(self, kind: str, name: str) -> Tensor:
        tensor = batches.tensors(self._batch)[name] if kind == "batch" else attrgetter(name)(self._model)
        return sharding.local(tensor).data


class Attempts:
    """Runs a rank file, whose `expect` lines may find halfway that it does not hold for this call."""

    def __init__(self, file: ModuleType, peers: Peers) -> None:
        self._peers, self._failures = peers, failed_guards(file) if peers.are_several else []
        self.has_guards = hasattr(file, "expect")

    def run(self, flat: Callable[[], Results], start: Snapshot | None) -> Results:
        self._failures.clear()
        try:
            found = flat()
        except Exception as error:
            if self._peers.are_several or not start:  # the other ranks would stay inside a collective
                raise
            self._failures.append(f"The flat step has stopped: {str(error).rstrip('.')}.")
        if start and (self.has_guards or self._failures) and self._peers.on_any(bool(self._failures))[0]:
            start.rewind()
            raise Eager(next(iter(self._failures), "A guard has failed on another rank."), kind="values")
        return found


@cache
def failed_guards(file: ModuleType) -> list[str]:
    """From now on the file's `expect` lines add to this list. A rank must go on, or the others would wait for ever."""
    failures: list[str] = []

    def expect(found: object, traced: object, where: str) -> None:
        if found != traced:
            failures.append(f"{where} reads a value that was {traced} when it was traced and is {found} now.")

    vars(file).update({"expect": expect} if hasattr(file, "expect") else {})
    return failures
