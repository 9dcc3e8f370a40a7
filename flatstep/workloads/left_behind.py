"""Find the tensors that a call leaves in a model's attributes, as `self.aux_loss = ...` does. They count as outputs."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from flatstep.workloads.parts import Opaque, Parts


def attributes_of(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(prefix="self")
    return {f"{path}.{name}": value for path, module in modules for name, value in vars(module).items()}


def left_behind(model: nn.Module, before: dict[str, Any], known: Iterable[Tensor]) -> dict[str, Tensor]:
    """The tensors in what has been assigned since `attributes_of` gave `before`, but for those that are `known`."""
    seen, found = set(map(id, (*known, *model.parameters(), *model.buffers()))), {}
    for path, value in attributes_of(model).items():
        with suppress(Opaque):
            for name, tensor in Parts({path: value}).tensors.items() if before.get(path) is not value else ():
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    found[name] = tensor
    return found
