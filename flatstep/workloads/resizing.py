"""Draw a workload's batches at any of its named sizes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from flatstep.errors import FlatstepError
from flatstep.files.ranges import Range
from flatstep.files.size import Point
from flatstep.workloads import batches

_DIMENSIONS = {"B": 0, "T": 1}


@dataclass
class SizedBatches:
    """Stands for a workload's `batch`. It takes the sizes as keywords, and without them draws at the typical size."""

    ranges: dict[str, Range]
    typical: Point
    draw: Callable[..., Any]
    seen: Sequence[tuple[Point, int]] = ()
    """Of a recording."""

    def __call__(self, generator: Generator, **sizes: int) -> Any:
        return self.draw(generator, **(self.typical | sizes if sizes or not self.seen else {}))


def with_sizes(batch: Callable[..., Any], ranges: dict[str, Range]) -> tuple[SizedBatches, bool]:
    """Also says whether the size that `batch` draws by itself is the typical one."""
    parameters = inspect.signature(batch).parameters
    if all(type(getattr(parameters.get(name), "default", None)) is int for name in ranges):
        own, draw = {name: parameters[name].default for name in ranges}, batch
    else:
        with torch.random.fork_rng([]):
            tensors = batches.tensors(batch(Generator())).values()
        own, draw = {}, batch
        for name in ranges:
            if name not in _DIMENSIONS or not any(x.dim() > _DIMENSIONS[name] for x in tensors):
                raise FlatstepError(
                    f"The batch has no size {name}. B is the first dimension of its tensors, and T the second. "
                    f"For any other, let the batch function take each size, as in batch(generator, {name}=8)."
                )
            own[name] = next(x.shape[_DIMENSIONS[name]] for x in tensors if x.dim() > _DIMENSIONS[name])
        draw = partial(_resized, batch, own)
    typical = {name: min(each.values, key=lambda value: abs(value - own[name])) for name, each in ranges.items()}
    return SizedBatches(ranges, typical, draw), typical == own


def _resized(batch: Callable[[Generator], Any], own: Point, generator: Generator, **sizes: int) -> Any:
    first = batch(generator)
    if sizes == own:
        return first
    more = [batch(generator) for _ in range((sizes["B"] - 1) // own["B"] if "B" in own else 0)]
    drawn, resized = [batches.tensors(each) for each in (first, *more)], []
    for key, tensor in drawn[0].items():
        shape = list(tensor.shape)
        for name, dim in ((name, _DIMENSIONS[name]) for name in own):
            if tensor.shape[dim : dim + 1] == (own[name],):
                shape[dim] = sizes[name]
        has_rows = "B" in own and tensor.shape[:1] == (own["B"],)
        rows = torch.cat([each[key] for each in drawn])[: shape[0]] if has_rows else tensor
        resized.append(like_in_variety(stretched(rows, shape), tensor))
    found = iter(resized)
    return batches.map_tensors(lambda _: next(found), first)


def stretched(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Elements are repeated or left out evenly, so padding keeps its share. Positions go on counting."""
    for dim, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old == new:
            continue
        if old > 1 and _is_discrete(tensor) and tensor.dtype != torch.bool and (tensor.diff(dim=dim) == 1).all():
            steps = torch.arange(new, dtype=tensor.dtype, device=tensor.device)
            tensor = tensor.narrow(dim, 0, 1) + steps.view(-1, *[1] * (tensor.dim() - dim - 1))
        else:
            tensor = tensor.index_select(dim, torch.linspace(0, old - 1, new, device=tensor.device).round().long())
    return tensor


def is_uniform(tensor: Tensor) -> bool:
    """Whether it has one value throughout, as a mask without padding has. Libraries take other paths for those."""
    lowest, highest = tensor.aminmax()
    return bool(lowest == highest)


def uniform_integers(batch: Mapping[str, Tensor]) -> list[str]:
    return [name for name, tensor in batch.items() if _is_discrete(tensor) and is_uniform(tensor)]


def like_in_variety(tensor: Tensor, model: Tensor) -> Tensor:
    """A copy that has padding if `model` has."""
    tensor = tensor.clone()
    if _is_discrete(tensor) and is_uniform(tensor) and not is_uniform(model):
        last = (-1,) * tensor.dim()
        tensor[last] = model.min() if tensor[last] != model.min() else model.max()
    return tensor


def set_mask(mask: Tensor, value: int | None) -> None:
    """Take its padding away, or with None give it some."""
    if value is not None:
        mask.fill_(value)
    elif is_uniform(mask):
        mask[(-1,) * mask.dim()] = not mask.any()


def _is_discrete(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and not (tensor.is_floating_point() or tensor.is_complex())
