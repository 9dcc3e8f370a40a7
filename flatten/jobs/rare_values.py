"""Change a tensor in place into one that training brings only now and then. See `flatten.ir.stresses`."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from flatten.ir.stresses import BATCH_SCALES, Aim


def stress_batch(tensors: dict[str, Tensor], stress: str, aims: Sequence[Aim], seed: int) -> None:
    """Aims that name no tensor of the batch are passed over."""
    for name, tensor in tensors.items():
        if values := [aim.value for aim in aims if aim.tensor == name]:
            # Tensors of one shape are changed in the same places, as tokens and their labels are.
            _stress_tensor(tensor, stress, [value for value in values if value is not None], random.Random(seed))


def _stress_tensor(tensor: Tensor, stress: str, values: list[float], chance: random.Random) -> None:
    match stress:
        case "ignored":
            for value in values:
                tensor.masked_fill_(_some(tensor, chance), value)
            if tensor.dim() > 1 and len(tensor) > 1:
                tensor[chance.randrange(len(tensor))] = values[0]
        case "all-ignored" | "all-low" | "all-high":
            tensor.fill_(values[0])
        case "one-kept":
            place = _place(tensor, chance)
            kept = tensor.max()
            tensor.fill_(values[0])[place] = kept
        case "holes":
            tensor.masked_fill_(_some(tensor, chance), values[0])
        case "low-row" | "high-row":
            place = _place(tensor, chance)
            tensor[place[:1]] = values[0]
            if tensor.dim() > 2:  # one query of another sample
                tensor[(place[0] - 1, *place[1:-1])] = values[0]
        case "repeated":
            place = _place(tensor, chance)
            tensor.copy_(tensor[place[:-1] if tensor.is_floating_point() and tensor.dim() > 1 else place].clone())
        case "few":
            three = torch.stack([tensor.min(), tensor.max(), tensor[_place(tensor, chance)]])
            tensor.copy_(three[torch.randint(3, tensor.shape, generator=_generator(chance)).to(tensor.device)])
        case "zero-row":
            put_zeros(tensor, chance)
        case "infinite-batch":
            tensor[_place(tensor, chance)] = chance.choice([math.inf, -math.inf])
        case "nan-batch":
            tensor[_place(tensor, chance)] = math.nan
        case _ if stress in BATCH_SCALES:
            tensor.mul_(float(BATCH_SCALES[stress]))


def put_zeros(tensor: Tensor, chance: random.Random) -> None:
    """In a row, and in a third of the columns. Each zero keeps the sign of the value that it replaces."""
    if tensor.dim() > 1 and len(tensor) > 1:
        tensor[chance.randrange(len(tensor))].mul_(0)
    tensor.mul_(~_some(tensor[(0,) * (tensor.dim() - 1)], chance))


def spoil(weight: Tensor, first: float, last: float, whole_columns: bool) -> None:
    """Put the two values in opposite corners, or in whole columns, which no lookup of a row can miss."""
    for end, value in ((0, first), (-1, last)):
        weight[(..., end) if whole_columns and weight.dim() > 1 else (end,) * weight.dim()] = value


def _some(like: Tensor, chance: random.Random) -> Tensor:
    """A mask of a third of the elements, and at least one."""
    order = torch.randperm(like.numel(), generator=_generator(chance))
    return (order < math.ceil(like.numel() / 3)).view(like.shape).to(like.device)


def _place(tensor: Tensor, chance: random.Random) -> tuple[int, ...]:
    return tuple(chance.randrange(size) for size in tensor.shape)


def _generator(chance: random.Random) -> torch.Generator:
    return torch.Generator().manual_seed(chance.getrandbits(48))
